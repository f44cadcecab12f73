"""What `--model` may name: a built-in kind, a torchvision or timm model, or a user's factory."""

import importlib
from collections.abc import Mapping
from difflib import get_close_matches
from types import ModuleType
from typing import Any, NamedTuple

from pydantic import PositiveFloat
from torch import nn

from ..datasets import Framing
from ..errors import InputError, unknown
from ..images import Shape
from ..methods import load_reference
from ..models import Classifier, Model
from ..models.factories import USUAL_CLASSES, Build, fitted
from ..settings import Settings


class Preprocessing(Settings):
    """From an image file to a network's input. By default, pixels are only scaled to [0, 1]."""

    framing: Framing = Framing()
    mean: tuple[float, ...] = (0.0,)
    std: tuple[PositiveFloat, ...] = (1.0,)

    def like(self, classifier: Classifier) -> "Preprocessing":
        """With the classifier's own normalisation."""
        mean, std = (each.flatten().tolist() for each in (classifier.mean, classifier.std))
        return self.replace(mean=mean, std=std)

    def __str__(self) -> str:
        mean, std = (",".join(f"{x:.4g}" for x in each) for each in (self.mean, self.std))
        plain = (set(self.mean), set(self.std)) == ({0}, {1})
        scale = "no normalisation" if plain else f"mean {mean}, std {std}"
        return f"{self.framing}, values in [0, 1], {scale}"


OUR_PREPROCESSING = Preprocessing().like(Classifier(nn.Identity()))


class Architecture(NamedTuple):
    name: str
    build: Build
    preprocessing: Preprocessing = Preprocessing()


def architecture(name: str, settings: Mapping[str, Any] | None = None) -> Architecture:
    """`settings` are those of a `Model`, if that is what `name` names."""
    library, _, member = name.partition(":")
    if library == "torchvision":
        return _from_torchvision(member)
    if library == "timm":
        return _from_timm_name(member)
    if name.endswith(".py"):
        raise InputError(f"name the model's class or function too, as in {name}:Net")
    found = load_reference(name) if member else Model.lookup(name)
    if isinstance(found, type) and issubclass(found, Model):
        model = found.parse(settings or {})
        return Architecture(
            model.name,
            lambda shape, count: model(shape, count or USUAL_CLASSES),
            OUR_PREPROCESSING,
        )
    return Architecture(name, fitted(found, name, (settings or {}).get("arguments")))


def from_timm(name: str, config: Mapping[str, Any], arguments: Mapping[str, Any]) -> Architecture:
    """`config` is a `pretrained_cfg`."""
    timm = _timm_with(name)

    def build(shape: Shape, classes: int | None) -> nn.Module:
        sizes = {"in_chans": shape.channels} | ({"num_classes": classes} if classes else {})
        if config.get("fixed_input_size"):
            sizes |= {"img_size": shape[1:]}
        # A folder's settings must not make timm download or open anything.
        inert = {"pretrained": False, "checkpoint_path": None}
        return timm.create_model(name, **{**arguments, **sizes, **inert})

    _, height, width = config.get("input_size", (3, 224, 224))
    side = int(height / min(config.get("crop_pct") or 0.875, 1))
    size = (side, side) if config.get("crop_mode") == "squash" else side
    framing = {"size": size, "crop": height} if height == width else {"size": (height, width)}
    framing |= {"interpolation": config.get("interpolation", "bilinear")}
    scale = {key: config[key] for key in ("mean", "std") if key in config}
    return Architecture(f"timm:{name}", build, Preprocessing.parse({"framing": framing} | scale))


def optional(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise InputError(f"this model needs {package}; run `pip install {package}`") from None


def _timm_with(name: str) -> ModuleType:
    timm = optional("timm")
    if ":" in name or not timm.is_model(name):
        raise unknown("timm model", name, _near(name, timm.list_models()))
    return timm


def _from_timm_name(name: str) -> Architecture:
    try:
        published = _timm_with(name).get_pretrained_cfg(name)
    except RuntimeError as error:
        raise InputError(f"timm:{name}: {error}") from None
    config = published.to_dict() if published else {}
    found = from_timm(name, config, {})
    # Without a tag such as ".a1_in1k", the name says nothing of the size that it was trained at.
    enlarge = "." in name or config.get("fixed_input_size", False)
    framing = found.preprocessing.framing.replace(enlarge=enlarge)
    return found._replace(preprocessing=found.preprocessing.replace(framing=framing))


def _from_torchvision(name: str) -> Architecture:
    from torchvision import models

    if name not in (names := models.list_models(models)):
        raise unknown("torchvision model", name, _near(name, names))
    usual = next(iter(models.get_model_weights(name))).transforms()
    framing = Framing(
        size=usual.resize_size[0],
        crop=usual.crop_size[0],
        interpolation=usual.interpolation.value,
        enlarge=name.startswith(("vit", "maxvit", "inception", "alexnet")),
    )
    return Architecture(
        f"torchvision:{name}",
        lambda _, classes: models.get_model(name, num_classes=classes or 1000),
        Preprocessing(framing=framing, mean=usual.mean, std=usual.std),
    )


def _near(name: str, names: list[str]) -> list[str]:
    """A library has too many names to list."""
    return get_close_matches(name, names, n=3, cutoff=0.4)
