"""Image folders: one folder a class, optionally under `train` and `test`."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import torch

from .. import limits
from ..errors import InputError
from ..images import Images
from ..seeds import generator
from .dataset import Dataset, Quota, held_out, sample_rows
from .framing import Framing
from .pictures import SUFFIXES, decode

Split = dict[str, list[Path]]
"""The files of each class."""

_TRAIN, _TEST = ("train", "training"), ("test", "testing", "val", "valid", "validation")
_UNREADABLE = {".arw", ".cr2", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef", ".psd", ".svg"}
_SYSTEM_FOLDERS = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def read_folder(folder: Path, framing: Framing, quota: Quota | None = None) -> Dataset:
    """Decode the images, or only a quota of each class in each split."""
    splits = _splits(folder)
    names = sorted({name for split in splits for name in split})
    limits.check_limit(len(names), limits.CLASSES, f"classes in '{folder}'")
    if len(names) < 2 or all(name.lower() in _TRAIN + _TEST for name in names):
        found = f"directly in {' and '.join(names)}" if names[1:] else f"in {len(names)} subfolders"
        raise InputError(
            f"'{folder}' has images {found}; it needs two or more subfolders, one for each class, "
            "such as cats/1.jpg and dogs/1.jpg"
        )
    if all(name.isdecimal() for name in names):
        names.sort(key=int)
    listed = [
        (file, label, part)
        for part, split in enumerate(splits)
        for label, name in enumerate(names)
        for file in split.get(name, ())
    ]
    labels, parts = torch.tensor([entry[1:] for entry in listed]).T
    is_test = parts == 1 if len(splits) == 2 else held_out(labels)
    train, test = (~is_test).nonzero()[:, 0], is_test.nonzero()[:, 0]
    if quota:
        most = quota(len(names))
        train, test = (
            rows[sample_rows(labels[rows], most, generator(0, "sample"))] for rows in (train, test)
        )
    rows = torch.cat([train, test])
    pixels, framing = decode([listed[row][0] for row in rows.tolist()], framing)
    images = Images(pixels=torch.from_numpy(pixels), labels=labels[rows])
    return Dataset(images[: len(train)], images[len(train) :], tuple(names), framing)


def _splits(folder: Path) -> list[Split]:
    """One split, or a training and a test split."""
    children = {child.name.lower(): child for child in _subfolders(folder)}
    # "train" may be a class, but then it holds images rather than folders of them.
    train, test = (
        next(filter(None, (_unwrapped(children[name]) for name in names if name in children)), {})
        for names in _split_names(list(children))
    )
    if len(train) > 1 and len(test) > 1:
        return [train, _spelt_like(train, test)]
    if len(train) > 1 or len(test) > 1:
        return [max(train, test, key=len)]
    if len(children) == 1:  # as an unpacked archive often is
        inner = _splits(*children.values())
        return inner if len(inner[0]) > 1 else [_classes(folder)]
    return [_classes(folder)]


def _split_names(names: list[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The usual names, or else a pair that differs only in them, as `seg_train` and `seg_test`."""
    for name in names if not set(names) & set(_TRAIN) else ():
        tests = tuple(re.sub("train(ing)?", word, name) for word in _TEST if "train" in name)
        if set(tests) & set(names):
            return (name,), tests
    return _TRAIN, _TEST


def _unwrapped(folder: Path) -> Split:
    """Its classes, even if unpacking has put them in `train/train`."""
    inner = folder / folder.name
    return _classes(inner if _subfolders(folder) == [inner] else folder)


def _spelt_like(train: Split, test: Split) -> Split:
    """`test/Cat` is `train/cat`, unless letter case is what tells some classes apart."""
    known = {name.casefold(): name for name in train}
    respelt = {known.get(name.casefold(), name): files for name, files in test.items()}
    return respelt if (len(known), len(respelt)) == (len(train), len(test)) else test


def _classes(folder: Path) -> Split:
    found = {_name(child): list(image_files(child)) for child in _subfolders(folder)}
    return {name: files for name, files in found.items() if files}


def _name(folder: Path) -> str:
    # macOS spells accented names in a form of its own, and old archives in no valid form.
    return unicodedata.normalize("NFC", os.fsencode(folder.name).decode(errors="backslashreplace"))


def image_files(folder: Path) -> Iterator[Path]:
    skipped = []
    for entry in _visible(folder):
        path = Path(entry)
        if entry.is_dir():
            yield from image_files(path)
        elif path.suffix.lower() in SUFFIXES:
            yield path
        elif path.suffix.lower() in _UNREADABLE:
            skipped.append(path)
    if skipped:
        message = "skipped %d in the format of '%s'; convert such images to PNG or JPEG"
        logging.getLogger("backfire").warning(message, len(skipped), skipped[0])


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry) for entry in _visible(folder) if entry.is_dir()]


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith(".")]
    except OSError as error:
        raise InputError(f"cannot read '{folder}': {error.strerror}") from None
    for link in (Path(entry) for entry in entries if entry.is_symlink() and entry.is_dir()):
        if any(map(link.samefile, link.parents)):
            raise InputError(f"'{link}' links to a folder that it is in; remove the link")
    return sorted((e for e in entries if e.name not in _SYSTEM_FOLDERS), key=lambda e: e.name)
