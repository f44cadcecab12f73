"""Fine-tuning on the recovered triggers with the right answers."""

import math

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Generator, Tensor, nn

from ...learning.inference import infer
from ...learning.models import Classifier
from ...learning.packing import Array
from ...learning.settings import Fraction
from ...learning.training import Batch, Job, LossTerm, Training, Transform
from ...learning.training.loop import fit
from ..detectors import Evidence
from .base import Patient, Repair


class Unlearning(Repair):
    """Fine-tunes on clean images stamped with the recovered triggers (Wang et al., 2019)."""

    kind = "unlearning"
    needs_trigger = True

    steps: PositiveInt = 100
    batch_size: PositiveInt = 32
    lr: PositiveFloat = 3e-4
    stamped_share: Fraction = 0.5
    anchor: NonNegativeFloat = 1.0
    jitter: float = 0.0
    noise: float = 0.0

    def __call__(self, patient: Patient, seed: int) -> None:
        model, clean = patient.model, patient.clean
        batches = math.ceil(len(clean) / self.batch_size)
        training = Training(
            epochs=math.ceil(self.steps / batches),
            batch_size=self.batch_size,
            lr=self.lr,
            weight_decay=0,
            precision="fp32",
            threads=1,
        )
        logits = infer(model, clean.pixels).to(clean.labels.device)
        job = Job(
            name="repair",
            labels=logits.softmax(1),
            transforms=(
                _Stamp(
                    evidence=patient.evidence,
                    share=self.stamped_share,
                    jitter=self.jitter,
                    noise=self.noise,
                ),
            ),
            losses=(_Anchor(logits=logits, weight=self.anchor),),
        )
        fit(model.requires_grad_(), job, clean, patient.classes, training, seed=seed)


class _Stamp(Transform):
    kind = "recovered-triggers"

    evidence: tuple[Evidence, ...]
    share: float
    jitter: float
    noise: float

    def __call__(self, batch: Batch, rng: Generator) -> Batch:
        images = batch.images.clone()
        n = round(len(images) * self.share)
        for i in range(n):
            e = self.evidence[i % len(self.evidence)]
            m, p = e.mask, e.pattern
            if self.noise:
                a = torch.rand((), generator=rng) * self.noise
                p = torch.lerp(p, m * torch.rand(p.shape, generator=rng), a)
            j = int(self.jitter)
            if j and i % 2:
                s = torch.randint(-j, j + 1, (2,), generator=rng).tolist()
                m, p = m.roll(s, (1, 2)), p.roll(s, (1, 2))
            images[i] = (images[i] * (1 - m) + p).clamp(0, 1)
        return batch._replace(images=images)


class _Anchor(LossTerm):
    kind = "logit-anchor"

    logits: Array
    weight: float

    def __call__(self, model: Classifier, batch: Batch, logits: Tensor) -> Tensor:
        return (
            self.weight
            * nn.functional.mse_loss(logits, self.logits[batch.rows])
            / self.logits.var()
        )
