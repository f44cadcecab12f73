"""Fused AdamW and SGD whose whole state is a flat list of tensors.

`torch.optim`'s classes import the compiler, which costs a second or more of every run, and their
learning rate cannot change inside a CUDA graph. Their kernels have neither problem.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from .recipes import Training


class Optimizer:
    def __init__(
        self, parameters: Iterable[Tensor], training: Training, state: Sequence[Tensor] = ()
    ) -> None:
        self.training = training
        self.lr = torch.zeros(())
        self._slots: dict[Tensor, list[Tensor]] = {}
        for parameter in parameters:
            self.lr = self.lr.to(parameter.device)
            self._slots[parameter] = slots = [torch.zeros_like(parameter)]
            if training.recipe != "sgd":  # Adam adds a second moment and a step count
                slots += [torch.zeros_like(parameter), torch.zeros_like(self.lr)]
        if state:
            for slot, saved in zip(self.state(), state, strict=True):
                slot.copy_(saved)

    def state(self) -> list[Tensor]:
        return [slot for slots in self._slots.values() for slot in slots]

    @torch.no_grad()
    def step(self) -> None:
        """Apply the gradients at the rate `self.lr`, then clear them."""
        parameters = [parameter for parameter in self._slots if parameter.grad is not None]
        gradients = [parameter.grad for parameter in self._slots if parameter.grad is not None]
        momenta, *rest = map(list, zip(*(self._slots[p] for p in parameters), strict=True))
        training = self.training
        shared = {"lr": self.lr, "weight_decay": training.weight_decay, "maximize": False}
        if training.recipe == "sgd":
            buffers = momenta if training.momentum else [None for _ in momenta]
            momentum = {"momentum": training.momentum, "dampening": 0.0, "nesterov": False}
            sgd(parameters, gradients, buffers, fused=True, **momentum, **shared)
        else:
            squares, steps = rest
            adam(
                parameters,
                gradients,
                momenta,
                squares,
                [],
                steps,
                fused=True,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=training.momentum,
                beta2=0.999,
                eps=1e-8,
                **shared,
            )
        for parameter in parameters:
            parameter.grad = None
