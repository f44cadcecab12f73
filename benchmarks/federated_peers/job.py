"""What the peers' forms of the job share: the network, the shares and the scoring."""

import json
from functools import cache
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

BATCH_SIZE, LEARNING_RATE, MOMENTUM = 32, 0.05, 0.9


class Network(nn.Sequential):
    """`small-cnn` from stock layers."""

    def __init__(self) -> None:
        super().__init__()
        for before, after in pairwise((3, 16, 32, 32)):
            self.extend([nn.Conv2d(before, after, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)])
        self.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten()])
        self.extend([nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 10)])

    def loss(self, images: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self(images), labels.long())

    def metrics(self, *_: Tensor) -> dict:
        return {}


@cache
def split(file: str, name: str) -> tuple[Tensor, Tensor]:
    """Resident float images, normalised as Backfire's are, and their labels."""
    with np.load(file) as arrays:
        pixels, labels = (torch.from_numpy(arrays[f"{part}_{name}"]) for part in "xy")
    images = pixels.permute(0, 3, 1, 2).contiguous().float().div_(255).sub_(0.5).div_(0.25)
    return images, labels.flatten()


def share(file: str, client: int, clients: int, seed: int) -> list[Tensor]:
    images, labels = split(file, "train")
    rows = np.random.default_rng(seed).permutation(len(labels))[client::clients]
    return [images[rows], labels[rows]]


@torch.no_grad()
def accuracy(network: nn.Module, file: str) -> float:
    images, labels = split(file, "test")
    answers = torch.cat([network(batch).argmax(1) for batch in images.split(128)])
    return (answers == labels).float().mean().item()


def report(final_accuracy: float, times: list[float]) -> None:
    """`times` are those at which the first round began and each one ended."""
    print(json.dumps({"accuracy": final_accuracy, "rounds": np.diff(times).tolist()}))
