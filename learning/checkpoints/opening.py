"""Telling what kind of checkpoint a path holds."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from ..datasets import Framing
from ..errors import InputError
from ..files import existing, read_text
from ..models import Model
from . import hugging_face
from .architectures import OUR_PREPROCESSING, Architecture, architecture, from_timm
from .checkpoint import Checkpoint
from .labels import names_in
from .states import State, read_state

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "pytorch_model.pth", "model.pth")


def open_checkpoint(
    path: str | Path, model: str | None = None, *, fallback: Architecture | None = None
) -> Checkpoint:
    """Read a weights file or a model folder. Only code that `model` names is ever imported.

    `fallback` serves for weights that do not say what their architecture is.
    """
    file = _weights_file(existing(path))
    state = read_state(file)
    try:
        if "blueprint" in state.metadata:
            return _from_run(state, model)
        if not model and file.name in _WEIGHT_FILES and (found := _from_folder(state)):
            return found
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"cannot read the settings of '{path}': {error!r}") from None
    if chosen := architecture(model) if model else fallback:
        return Checkpoint(state, chosen)
    raise InputError(
        f"'{path}' does not say what its architecture is; give --model FILE.py:FACTORY, "
        "torchvision:NAME, timm:NAME or a built-in kind"
    )


def served_beside(first: Checkpoint, path: str | Path) -> list[Checkpoint]:
    """The other models that a run serves with the one that was opened from `path`."""
    count, folder = first.state.metadata.get("served", "1"), existing(path)
    if count == "1":
        return []
    file = folder / "defense.safetensors"
    if not file.is_file():
        raise InputError(
            f"'{first.state.path}' is one of {count} models that answer together, and says nothing "
            f"of the others; audit the run's folder, with its {file.name}"
        )
    state = read_state(file)
    try:
        # Not as a `Defended`, which would import the architecture that the file names.
        stored = json.loads(state.metadata["value"])
        others = [
            {key: state.tensors[place["array"]] for key, place in stored["members"][name].items()}
            for name in stored["served"][1:]
        ]
    except (LookupError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise InputError(f"cannot read the models in '{file}': {error!r}") from None
    return [replace(first, state=State(file, tensors)) for tensors in others]


def _weights_file(path: Path) -> Path:
    if path.is_file():
        return path
    for name in _WEIGHT_FILES:
        if (path / name).is_file():
            return path / name
    raise InputError(f"'{path}' has no {' or '.join(_WEIGHT_FILES[:2])}; name the weights file")


def _from_run(state: State, model: str | None) -> Checkpoint:
    stored = json.loads(state.metadata["blueprint"])
    kind = stored["model"]["kind"]
    if not model and kind not in Model.built_in():
        raise InputError(
            f"'{state.path}' names the model {kind!r}, and a file is never trusted to name code; "
            "if you trust it, pass it as --model"
        )
    same = not model or model.rpartition(":")[2] == kind.rpartition(":")[2]
    settings = {key: value for key, value in stored["model"].items() if same and key != "kind"}
    found = architecture(model or kind, settings)
    # However it is built, it was trained on images of this size with our normalisation.
    preprocessing = OUR_PREPROCESSING.replace(framing=Framing(size=stored["shape"][1:]))
    labels = _json(state.path.with_name("result.json")).get("classes", ())
    named = len(labels) == stored["classes"] and not all(map(str.isdecimal, labels))
    return Checkpoint(state, found._replace(preprocessing=preprocessing), tuple(labels) * named)


def _from_folder(state: State) -> Checkpoint | None:
    folder = state.path.parent
    companions = tuple(
        file
        for name in ("config.json", "preprocessor_config.json")
        if (file := folder / name).is_file()
    )
    config = _json(folder / "config.json")
    if "architecture" in config:
        # Early folders have no `pretrained_cfg`, and hold the same keys at the top.
        published = config.get("pretrained_cfg", config)
        arguments = {key: config[key] for key in ("global_pool",) if key in config}
        found = from_timm(
            config["architecture"], published, arguments | config.get("model_args", {})
        )
        labels = config.get("label_names") or config.get("labels") or _imagenet_labels(config)
        return Checkpoint(state, found, names_in(labels), companions)
    if "model_type" in config:
        preprocessing = hugging_face.preprocessing(_json(folder / "preprocessor_config.json"))
        found = Architecture(config["model_type"], lambda *_: nn.Identity(), preprocessing)
        labels = names_in(config.get("id2label", ()))
        placeholders = all(label.startswith("LABEL_") for label in labels)
        return hugging_face.HuggingFaceCheckpoint(
            state, found, () if placeholders else labels, companions
        )
    return None


def _imagenet_labels(config: dict[str, Any]) -> list[str]:
    """Timm leaves them out of the folders of its ImageNet models."""
    from timm.data import ImageNetInfo

    tag = config.get("pretrained_cfg", {}).get("tag") or ""
    is_imagenet = config.get("num_classes") == 1000 and tag.endswith("in1k")
    return list(ImageNetInfo().label_descriptions()) if is_imagenet else []


def _json(path: Path) -> dict[str, Any]:
    return json.loads(read_text(path)) if path.is_file() else {}
