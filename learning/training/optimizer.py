"""Fused AdamW and SGD whose whole state is a flat list of tensors.

`torch.optim`'s classes import the compiler, which costs a second or more of every run, and their
learning rate cannot change inside a CUDA graph. Their kernels have neither problem.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from ..errors import InputError
from .recipes import Training


class Optimizer:
    def __init__(
        self, parameters: Iterable[Tensor], training: Training, state: Sequence[Tensor] = ()
    ) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if not self.parameters:
            raise InputError(
                "the model has nothing to train: it has no weights that are not frozen"
            )
        self.training = training
        self.lr = torch.zeros((), device=self.parameters[0].device)
        self._rate = 0.0
        adaptive = [] if training.recipe == "sgd" else self.parameters
        self._momenta = [torch.zeros_like(parameter) for parameter in self.parameters]
        self._squares = [torch.zeros_like(parameter) for parameter in adaptive]
        self._steps = [torch.zeros_like(self.lr) for _ in adaptive]
        for slot, saved in zip(self.state(), state, strict=bool(state)):
            slot.copy_(saved)

    def state(self) -> list[Tensor]:
        return [*self._momenta, *self._squares, *self._steps]

    def set_rate(self, rate: float) -> None:
        if rate != self._rate:
            self._rate = rate
            self.lr.fill_(rate)

    def reset(self) -> None:
        torch._foreach_zero_(self.state())

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> None:
        """Apply one gradient for each parameter, at the rate `self.lr`."""
        gradients = list(map(_laid_out_like, gradients, self.parameters))
        training = self.training
        shared = {"lr": self.lr, "weight_decay": training.weight_decay, "maximize": False}
        if training.recipe == "sgd":
            momenta = [each if training.momentum else None for each in self._momenta]
            momentum = {"momentum": training.momentum, "dampening": 0.0, "nesterov": False}
            sgd(self.parameters, gradients, momenta, fused=True, **momentum, **shared)
        else:
            adam(
                self.parameters,
                gradients,
                self._momenta,
                self._squares,
                [],
                self._steps,
                fused=True,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=training.momentum,
                beta2=0.999,
                eps=1e-8,
                **shared,
            )


def _laid_out_like(gradient: Tensor, parameter: Tensor) -> Tensor:
    """The fused kernels walk raw memory, and on a CPU do not check that the strides agree."""
    if gradient.stride() == parameter.stride():
        return gradient
    return torch.empty_like(parameter).copy_(gradient)
