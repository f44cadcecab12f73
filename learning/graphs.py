"""Replaying a step as one CUDA graph: on a GPU, small models wait mostly for kernel launches."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UP_CALLS = 2


class Replayed:
    """Calls `step(*tensors)`, which must run the same operations on the same shapes each time.

    The step reports by writing into tensors that outlive it. Off a GPU it is simply called.
    """

    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self._step = step
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._calls = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        if self._stream is None:
            return self._step(*inputs)
        if self._graph is None:
            self._prepare(self._stream, inputs)
        if self._graph is not None:
            for slot, tensor in zip(self._inputs, inputs, strict=True):
                slot.copy_(tensor)
            self._graph.replay()
        return None

    def _prepare(self, stream: torch.cuda.Stream, inputs: tuple[Tensor, ...]) -> None:
        """Run a real step on the side stream, as capture requires beforehand, or capture one."""
        self._calls += 1
        self._inputs = [tensor.clone() for tensor in inputs]
        main = torch.cuda.current_stream(stream.device)
        stream.wait_stream(main)
        if self._calls <= _WARM_UP_CALLS:
            with torch.cuda.stream(stream):
                self._step(*self._inputs)
        else:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
                self._step(*self._inputs)
        main.wait_stream(stream)
