"""Weight files as people save them. No code in a file is ever run."""

import io
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from .. import limits
from ..errors import InputError
from ..files import write_atomically
from ..packing import load_tensors, save_tensors

USUAL_NAMES = ("state_dict", "model_state_dict", "model", "net", "network", "model_state")
"""What a model is called among other things, the likeliest first."""

_RESAVE = "where you trust it, save it again with torch.save(model.state_dict(), FILE)"
_COMMON_OBJECTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


@dataclass(frozen=True)
class State:
    """A file's weights, and enough of what surrounds them to write another like it."""

    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    nesting: tuple[str, ...] = ()
    """The keys that lead to the weights."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Numbers and text stored beside them."""

    def write(self, path: Path, tensors: Mapping[str, Tensor]) -> None:
        """Save other weights in their place: as safetensors or for `torch.load`, by the suffix."""
        if path.suffix.lower() == ".safetensors":
            return save_tensors(path, tensors, **self.metadata)
        content: dict[str, Any] = {key: t.cpu().contiguous() for key, t in tensors.items()}
        for key in reversed(self.nesting):
            content = {key: content}
        file = io.BytesIO()
        torch.save(self.notes | content, file)
        return write_atomically(path, file.getvalue())


def read_state(path: Path) -> State:
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"'{path}' is only a Git LFS pointer; fetch the file with `git lfs pull`")
    if start[8:9] == b"{":
        try:
            return State(path, *load_tensors(path))
        except SafetensorError as error:
            raise InputError(f"'{path}' is damaged or cut short: {error}") from None
    content = _read_torch_file(path, start)
    found = dict(_state_dicts(content))
    if not found:
        holds = "a whole pickled model" if _holds_object(content) else "no state dict"
        raise InputError(f"'{path}' holds {holds}; {_RESAVE}")
    nesting = _likeliest(found, path)
    _check_values(found[nesting], path)
    notes = {key: item for key, item in content.items() if isinstance(item, int | float | str)}
    return State(path, found[nesting], nesting=nesting, notes=notes)


class _Ignored:
    """Stands in for every class and function that a file names, and does nothing."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.is_module = isinstance(state, dict) and "_modules" in state


def _read_torch_file(path: Path, start: bytes) -> Any:
    archived = start.startswith(b"PK")
    if not (zipfile.is_zipfile(path) if archived else start.startswith(b"\x80")):
        raise InputError(f"'{path}' is not a safetensors or PyTorch file, or it is cut short")
    if archived:
        _check_archive(path)
    serialization = torch.serialization
    try:
        names = serialization.get_unsafe_globals_in_checkpoint(path) if archived else ()
        stand_ins: list[Any] = [(_Ignored, name) for name in {*names, *_COMMON_OBJECTS}]
        # From an open file, so that the suffix does not decide how it is read.
        with (
            serialization.safe_globals(stand_ins),
            warnings.catch_warnings(action="ignore"),
            path.open("rb") as file,
        ):
            return torch.load(file, "cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception:  # torch raises a dozen kinds, with advice to turn the protection off
        raise InputError(
            f"'{path}' is damaged, or holds a whole pickled model, TorchScript or other objects "
            f"that cannot be read without running code; {_RESAVE}"
        ) from None


def _check_archive(path: Path) -> None:
    """Torch unpacks whatever it is given, and never compares the checksums that it wrote."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            size = sum(member.file_size for member in members)
            limits.check_bytes(size, limits.ARRAY_BYTES, f"unpacked, '{path}'")
            if not any(member.filename.endswith("/data.pkl") for member in members):
                raise InputError(
                    f"'{path}' is an archive, but not PyTorch's; name the weights file"
                )
            # Checksums can be switched off in torch, which leaves them 0.
            if any(member.CRC for member in members) and (name := archive.testzip()):
                raise InputError(f"'{path}' is damaged: {name!r} in it does not match its checksum")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"'{path}' is damaged: {error}") from None


def _check_values(tensors: Mapping[str, Tensor], path: Path) -> None:
    for key, tensor in tensors.items():
        if tensor.is_meta or tensor.is_quantized or tensor.layout != torch.strided:
            raise InputError(f"'{path}' has {key!r} sparse, quantised or empty; save plain tensors")
    # A small file can describe a vast tensor that repeats one value.
    size = sum(tensor.nbytes for tensor in tensors.values())
    limits.check_bytes(size, limits.ARRAY_BYTES, f"the weights in '{path}'")


def _holds_object(content: Any) -> bool:
    items = content.values() if isinstance(content, Mapping) else [content]
    return any(getattr(item, "is_module", False) for item in items)


def _state_dicts(
    node: Any, keys: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], dict[str, Tensor]]]:
    if not isinstance(node, Mapping) or len(keys) > 3:
        return
    named = {key: item for key, item in node.items() if isinstance(key, str)}
    tensors = {key: item.detach() for key, item in named.items() if isinstance(item, Tensor)}
    if any(tensor.ndim > 1 for tensor in tensors.values()):
        yield keys, tensors
    for key, item in named.items():
        if "optim" not in key.lower():
            yield from _state_dicts(item, (*keys, key))


def _likeliest(found: Mapping[tuple[str, ...], dict[str, Tensor]], path: Path) -> tuple[str, ...]:
    def rank(keys: tuple[str, ...]) -> tuple[list[int], int]:
        usual = [USUAL_NAMES.index(key) if key in USUAL_NAMES else len(USUAL_NAMES) for key in keys]
        return usual or [len(USUAL_NAMES)], -len(found[keys])

    first, *others = sorted(found, key=rank)
    if others and rank(others[0]) == rank(first):
        names = " and ".join(repr(".".join(keys)) for keys in (first, others[0]))
        raise InputError(f"'{path}' holds several models, such as {names}; save one by itself")
    return first
