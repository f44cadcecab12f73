"""What the hardware offers, and how to get the most from it."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from .errors import InputError, unknown


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`cpu`, `cuda`, `cuda:N`, or `auto` for CUDA where there is one."""
    name = str(name)
    gpus = 0 if name == "cpu" else torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not (gpus and torch.cuda.is_available())):
        _reuse_freed_memory()
        return torch.device("cpu")
    if name.startswith("cuda") and not gpus:
        raise InputError(f"device {name!r}: torch finds no GPU here; use 'cpu'")
    names = ["auto", "cpu", "cuda", *(f"cuda:{index}" for index in range(gpus))]
    if name not in names:
        raise unknown("device", name, names)
    torch.backends.cudnn.deterministic = True  # the same seed must give the same weights
    return torch.device("cuda", int(name.partition(":")[2] or torch.cuda.current_device()))


def describe_device(device: torch.device) -> str:
    """What, beside the settings, decides how sums are rounded."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


def has_fast_bf16(device: torch.device) -> bool:
    """Emulated bf16 is many times slower than fp32, so only the real thing counts."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


@cache
def cores() -> int:
    """The cores that this process may use, under its affinity and its container's quota."""
    from joblib import cpu_count

    allowed = cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(allowed, int(asked)) if asked.isdigit() and int(asked) else allowed


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give the calling thread's operations `count` threads."""
    before = torch.get_num_threads()
    if count == before:  # setting it is slow, and holds up other threads
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_to_one_thread() -> None:
    """Set up a new worker thread. This also changes torch's default for later threads."""
    torch.get_num_threads()  # makes torch set this thread up now, not over our choice later
    torch.set_num_threads(1)


@cache
def _reuse_freed_memory() -> None:
    """Stop glibc from returning each step's buffers to the kernel, to be zeroed again next step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3
        for option, mebibytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(option, mebibytes << 20)
