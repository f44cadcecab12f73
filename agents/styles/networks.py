"""AdaIN's encoder and decoder: VGG-19 up to relu4_1 and its mirror image, or a small pair."""

from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path

from torch import Tensor, nn

from ...learning.checkpoints.states import read_state
from ...learning.errors import InputError
from ...learning.seeds import global_generator

Stages = tuple[tuple[int, ...], ...]
"""The widths of the convolutions at each resolution."""

VGG: Stages = ((64, 64), (128, 128), (256, 256, 256, 256), (512,))
SMALL: Stages = ((16,), (32, 32))


class Painter(nn.Module):
    """Layers are numbered as in the widely shared `vgg_normalised.pth` and `decoder.pth`."""

    def __init__(self, stages: Stages) -> None:
        super().__init__()
        widths = [
            (3, 0),
            *((width, level) for level, stage in enumerate(stages) for width in stage),
        ]
        with global_generator(0, "painter"):
            down: list[nn.Module] = [nn.Conv2d(3, 3, 1)]
            up: list[nn.Module] = []
            for (before, level), (after, next_level) in pairwise(widths):
                if next_level > level:
                    down.append(nn.MaxPool2d(2, ceil_mode=True))
                    up.insert(0, nn.Upsample(scale_factor=2))
                down += _convolution(before, after)
                up = _convolution(after, before) + up
        self.encoder, self.decoder = nn.Sequential(*down), nn.Sequential(*up[:-1])

    def features(self, images: Tensor) -> list[Tensor]:
        """The output of every ReLU of the encoder."""
        found = []
        for layer in self.encoder:
            images = layer(images)
            if isinstance(layer, nn.ReLU):
                found.append(images)
        return found


def published_painter(encoder: Path, decoder: Path) -> Painter:
    painter = Painter(VGG)
    for name, path in (("encoder", encoder), ("decoder", decoder)):
        part = painter.get_submodule(name)
        part.load_state_dict(_pick(read_state(path).tensors, part.state_dict(), name, path))
    return painter


def _pick(
    given: Mapping[str, Tensor], wanted: Mapping[str, Tensor], name: str, path: Path
) -> dict[str, Tensor]:
    """The wanted tensors alone: an encoder's file usually goes on past relu4_1."""
    for key, tensor in wanted.items():
        if key not in given or given[key].shape != tensor.shape:
            raise InputError(
                f"'{path}' is not an AdaIN {name}: it lacks {key!r} of shape {list(tensor.shape)}"
            )
    return {key: given[key] for key in wanted}


def _convolution(before: int, after: int) -> list[nn.Module]:
    return [nn.ReflectionPad2d(1), nn.Conv2d(before, after, 3), nn.ReLU()]
