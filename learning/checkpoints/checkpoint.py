"""A stored model: enough to build it, and to store a changed one in the same form."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from ..errors import InputError
from ..files import check_vacant, draft_folder, publish
from ..images import Shape
from ..seeds import global_generator
from .architectures import Architecture
from .matching import Match
from .states import State

_FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".th", ".tar")


@dataclass(frozen=True)
class Checkpoint:
    state: State
    architecture: Architecture
    labels: tuple[str, ...] = ()
    """The names of its classes, if it has any."""
    companions: tuple[Path, ...] = ()
    """The files that make a model folder of its weights."""

    @classmethod
    def of(cls, network: nn.Module) -> "Checkpoint":
        """A model in memory, which is saved as a plain state dict."""
        name = type(network).__name__
        return cls(State(Path(name), network.state_dict()), Architecture(name, lambda *_: network))

    def network(self, shape: Shape) -> nn.Module:
        """With its weights, which also say how many classes and channels it has."""
        network = self._build(shape, None)
        classes = None
        for _, own, stored in Match(network, self.state).misshapen():
            if own.ndim != stored.ndim:
                continue
            if own.shape[1:] == stored.shape[1:]:
                classes = len(stored)
            elif own.ndim == 4 and own.shape[1] == shape.channels and stored.shape[1] <= 4:
                shape, classes = shape._replace(channels=stored.shape[1]), classes or 0
        if classes is not None:
            network = self._build(shape, classes or None)
        Match(network, self.state).load()
        return network.eval()

    def check_destination(self, out: Path) -> None:
        """Refuse, before any work, a place that `save` could not write."""
        if not self._is_folder(out) and (out.exists() or out.is_symlink()):
            raise InputError(f"'{out}' exists and is never overwritten; choose a new name")
        if "blueprint" in self.state.metadata and out.suffix.lower() != ".safetensors":
            raise InputError(
                f"'{out}' would lose the run's architecture and normalisation; "
                "give it the suffix .safetensors"
            )
        check_vacant(out)

    def save(self, network: nn.Module, out: Path) -> Path:
        """Write the network as this checkpoint was written, and return where it went."""
        with draft_folder(out) as draft:
            if self._is_folder(out):
                for file in self.companions:
                    shutil.copyfile(file, draft / file.name)
                self._write(network, draft / "model.safetensors")
                return publish(draft, out)
            self._write(network, draft / out.name)
            self.check_destination(out)  # a repair takes a while
            out.touch(exist_ok=False)
            return (draft / out.name).replace(out)

    def _write(self, network: nn.Module, path: Path) -> None:
        self.state.write(path, Match(network, self.state).as_stored())

    def _is_folder(self, out: Path) -> bool:
        return bool(self.companions) and out.suffix.lower() not in _FILE_SUFFIXES

    def _build(self, shape: Shape, classes: int | None) -> nn.Module:
        name = self.architecture.name
        try:
            with global_generator(0, "weights"):
                network = self.architecture.build(shape, classes)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"cannot build {name}: {type(error).__name__}: {error}") from error
        if not isinstance(network, nn.Module):
            raise InputError(f"{name} should give an nn.Module, not {type(network).__name__}")
        return network
