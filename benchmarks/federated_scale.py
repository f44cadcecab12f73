"""Time and peak memory of the job of `federated_speed.py` as its clients grow in number.

    python benchmarks/federated_scale.py cifar10.npz

Each client fills its last batch, so more clients mean more steps over the same images.
"""

import argparse
import math
from pathlib import Path

import numpy as np
from federated_speed import time_one

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("data", type=Path)
parser.add_argument("--clients", type=int, nargs="+", default=[100, 1000])
parser.add_argument("--rounds", type=int, default=4)
given = parser.parse_args()
with np.load(given.data) as arrays:
    images = len(arrays["y_train"])

print("| Clients | Steps a round | Whole (s) | A round (s) | A step (ms) | Peak MiB |")
print("|---" * 6 + "|")
for clients in given.clients:
    steps = clients * math.ceil(images / clients / 32)
    timing = time_one("backfire", given.data.resolve(), clients, given.rounds, seed=0)
    print(
        f"| {clients} | {steps} | {timing.whole:.1f} | {timing.a_round:.1f} "
        f"| {1000 * timing.a_round / steps:.2f} | {timing.peak_mib:.0f} |",
        flush=True,
    )
