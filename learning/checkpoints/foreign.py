"""Any image classifier as a function from pixels in [0, 1] to logits."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import InputError
from ..inference import device_of
from ..models import Classifier
from .architectures import Preprocessing

_SQUASHES = ("softmax", "log_softmax", "sigmoid")


class Foreign(Classifier):
    """Learns from one pass how the network takes its input and where its logits are.

    A final softmax is undone by reading what went into it: a saturated one passes no gradient.
    """

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, example: Tensor) -> None:
        network = getattr(network, "_orig_mod", network)  # compiled code would ignore our hooks
        if isinstance(network, nn.DataParallel | nn.parallel.DistributedDataParallel):
            network = network.module
        super().__init__(network, preprocessing.mean, preprocessing.std)
        channels = example.shape[1]
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channels):
                raise InputError(f"{name} has {len(values)} values but the model takes {channels}")
        self.to(device_of(network)).eval()
        self._squashed = False
        example = example.to(self.mean.device)
        try:
            self._learn(example)
        except InputError:
            raise
        except Exception as error:
            shape = "x".join(map(str, example.shape[1:]))
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"the model fails on images of {shape} ({type(error).__name__}: {cause}); "
                "if it takes another size, give --size"
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        if self._squashed:
            with _LastSquash() as squash:
                self._answer(images)
            logits = squash.input
        else:
            logits = self._answer(images)
        assert logits is not None
        logits = logits.reshape(len(logits), -1)
        # One logit says how much likelier the second of two classes is.
        return torch.cat([-logits, logits], 1) / 2 if logits.shape[1] == 1 else logits

    @torch.no_grad()
    def _learn(self, example: Tensor) -> None:
        try:
            self._answer(example.clone(memory_format=torch.channels_last))
        except RuntimeError:  # `view` refuses channels-last maps
            self.contiguous = True
        with _LastSquash() as squash:
            answer = self._answer(example)
        if answer.shape[0] != len(example) or sum(size > 1 for size in answer.shape[1:]) > 1:
            raise InputError(f"the model gives {list(answer.shape[1:])} an image, not class scores")
        if squash.output is not None and squash.output.numel() == answer.numel():
            output = squash.output.reshape(answer.shape)
            forms = (output, output.log(), output.exp())
            self._squashed = any(torch.allclose(answer, form, atol=1e-4) for form in forms)
        self.classes = self(example).shape[1]

    def _answer(self, images: Tensor) -> Tensor:
        return _scores(super().forward(images))


class _LastSquash(TorchFunctionMode):
    """Remembers the last softmax or the like, whether a layer or a function."""

    input: Tensor | None = None
    output: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if getattr(func, "__name__", "") in _SQUASHES:
            self.input, self.output = args[0] if args else kwargs["input"], result
        return result


def _scores(output: Any) -> Tensor:
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = output.get("logits", list(output.values()))
    if isinstance(output, list | tuple):  # beside features, which are wider
        tensors = [item for item in output if isinstance(item, Tensor) and item.ndim == 2]
        output = min(tensors, key=lambda item: item.shape[1], default=None)
    if not isinstance(output, Tensor):
        raise InputError("the model should return class scores, or an object with `logits`")
    return output
