"""The two published datasets that are read straight from their zip files."""

import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import ZipFile

from .dataset import Dataset
from .samples import from_samples

_GTSRB_HOME = "https://sid.erda.dk/public/archives/daaeac0d7ce1152aea9b61d9f1e19370"
# Torchvision has the first round's 26,640 training images; the literature uses the final 39,209.
GTSRB_FILES = {
    f"{_GTSRB_HOME}/GTSRB_Final_Training_Images.zip": "f33fd80ac59bff73c82d25ab499e03a3",
    f"{_GTSRB_HOME}/GTSRB_Final_Test_Images.zip": "c7e4e6327067d32654124b0fe9e82185",
    f"{_GTSRB_HOME}/GTSRB_Final_Test_GT.zip": "fe31e9c9270bbcd7b84b7f21a9d9d9e5",
}
TINY_IMAGENET_FILES = {
    "https://cs231n.stanford.edu/tiny-imagenet-200.zip": "90528d7ca1a48142e341f4ef8d21d0de"
}


def read_gtsrb(train_file: Path, test_file: Path, truth_file: Path) -> Dataset:
    with ZipFile(train_file) as train, ZipFile(test_file) as test, ZipFile(truth_file) as truth:
        rows = csv.DictReader(_lines(truth, "GT-final_test.csv"), delimiter=";")
        labels = {row["Filename"]: int(row["ClassId"]) for row in rows}
        splits = [
            _decoded(train, ((file, int(file.parent.name)) for file in _files(train, ".ppm"))),
            _decoded(test, ((file, labels[file.name]) for file in _files(test, ".ppm"))),
        ]
        return from_samples(splits, size=32)


def read_tiny_imagenet(file: Path, classes: int) -> Dataset:
    """The first classes in the order of their WordNet ids. The validation images are the test."""
    with ZipFile(file) as archive:
        kept = sorted(_lines(archive, "wnids.txt"))[:classes]
        words = dict(line.split("\t") for line in _lines(archive, "words.txt"))
        truth = dict(line.split("\t")[:2] for line in _lines(archive, "val_annotations.txt"))
        listed: dict[str, list[tuple[PurePosixPath, int]]] = {"train": [], "val": []}
        for image in _files(archive, ".JPEG"):
            split = image.parts[1]
            wnid = truth[image.name] if split == "val" else image.parts[2]
            if wnid in kept:
                listed[split].append((image, kept.index(wnid)))
        splits = [_decoded(archive, images) for images in listed.values()]
        return from_samples(splits, [words[wnid].partition(",")[0] for wnid in kept])


def _files(archive: ZipFile, ending: str) -> list[PurePosixPath]:
    return [PurePosixPath(name) for name in sorted(archive.namelist()) if name.endswith(ending)]


def _lines(archive: ZipFile, name: str) -> list[str]:
    return archive.read(str(_files(archive, name)[0])).decode().splitlines()


def _decoded(
    archive: ZipFile, listed: Iterable[tuple[PurePosixPath, int]]
) -> Iterator[tuple[Any, int]]:
    from PIL import Image

    for file, label in listed:
        yield Image.open(io.BytesIO(archive.read(str(file)))).convert("RGB"), label
