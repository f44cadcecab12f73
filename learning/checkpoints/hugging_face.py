"""Model folders of the transformers library, which renames weights as it loads and saves them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import InputError
from ..images import Shape
from ..models.ceilings import CEILING, load_weights
from ..packing import load_tensors, save_tensors
from ..seeds import global_generator
from .architectures import Preprocessing, optional
from .checkpoint import Checkpoint

_RESAMPLING = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}
_CROPPED_BELOW = 384


class HuggingFaceCheckpoint(Checkpoint):
    def network(self, shape: Shape) -> nn.Module:
        folder = self.state.path.parent
        with _quiet() as transformers, global_generator(0, "weights"):
            try:
                network, loading = transformers.AutoModelForImageClassification.from_pretrained(
                    folder,
                    local_files_only=True,
                    trust_remote_code=False,
                    attn_implementation="eager",  # a configuration may name code to download
                    dtype=torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # so that they are reported, and named below
                )
            except (OSError, ValueError, RuntimeError) as error:
                cause = str(error).strip().partition("\n")[0]
                raise InputError(
                    f"cannot load an image classifier from '{folder}': {cause}"
                ) from None
        misshapen = [key for key, *_ in loading["mismatched_keys"]]
        if unloaded := sorted([*loading["missing_keys"], *misshapen]):
            raise InputError(f"'{folder}' lacks {unloaded[0]!r}, or has it in another shape")
        ceilings = {
            key.removeprefix(f"{CEILING}:"): tensor
            for key, tensor in self.state.tensors.items()
            if key.startswith(f"{CEILING}:")
        }
        load_weights(network, network.state_dict() | ceilings)
        return network.eval()

    def check_destination(self, out: Path) -> None:
        if not self._is_folder(out):
            raise InputError(f"a Hugging Face model is saved as a folder, not as '{out.name}'")
        super().check_destination(out)

    def _write(self, network: Any, path: Path) -> None:
        weights = network.state_dict()
        ceilings = {key: weights.pop(key) for key in list(weights) if key.endswith(f".{CEILING}")}
        with _quiet():
            network.save_pretrained(path.parent, state_dict=weights)
        if ceilings:  # added afterwards, to keep the names that the layers have once loaded
            tensors, metadata = load_tensors(path)
            marked = {f"{CEILING}:{key}": tensor for key, tensor in ceilings.items()}
            save_tensors(path, tensors | marked, **metadata)


def preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    """From a `preprocessor_config.json`."""
    size, crop = config.get("size") if config.get("do_resize", True) else None, None
    if isinstance(size, Mapping):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    if config.get("do_center_crop") and (crop := config.get("crop_size")):
        crop = crop["height"] if isinstance(crop, Mapping) else crop
    elif (share := config.get("crop_pct")) and isinstance(size, int) and size < _CROPPED_BELOW:
        size, crop = int(size / share), size
    interpolation = _RESAMPLING.get(config.get("resample", 2), "bilinear")
    settings: dict[str, Any] = {"mean": [0.0], "std": [1.0]}
    if config.get("do_normalize", True):
        settings = {key: config.get(f"image_{key}", value) for key, value in settings.items()}
    # Ours are for pixels in [0, 1].
    top = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    settings = {
        key: (torch.tensor(value, dtype=torch.float64) / top).view(-1).tolist()
        for key, value in settings.items()
    }
    framing = {"size": size, "crop": crop, "interpolation": interpolation}
    return Preprocessing.parse(settings | {"framing": framing})


@contextmanager
def _quiet() -> Iterator[Any]:
    """The library, without the progress bars and loading reports that it prints."""
    transformers = optional("transformers")
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
