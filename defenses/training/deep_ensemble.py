from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...learning import limits
from ...learning.models import Classifier
from ...learning.training import Batch, Job, LossTerm
from .base import Defense, Pool, Prerequisite, Train
from .defended import Defended


class DeepEnsemble(Defense):
    """Average independently and adversarially trained models (Lakshminarayanan et al., 2017)."""

    kind = "deep-ensemble"

    members: Annotated[int, Field(ge=1, le=limits.REPEATS)] | None = None
    """By default, as many as there are agents beside the defender."""
    epsilon: NonNegativeFloat = 0.01
    """The adversarial step, as a share of the pixel range. 0 leaves the term out."""

    @property
    def needs(self) -> set[Prerequisite]:
        return set() if self.members else {"other agents"}

    def fit(self, pool: Pool, train: Train) -> Defended:
        losses = (SignedGradientLoss(epsilon=self.epsilon),) if self.epsilon else ()
        jobs = [
            Job(name=f"member-{index}", weights_seed=index, batches_seed=index, losses=losses)
            for index in range(self.members or len(pool.agents()))
        ]
        return pool.serve(*train(jobs))


class SignedGradientLoss(LossTerm):
    """The cross-entropy after one step against the model (Goodfellow et al., 2015)."""

    kind = "signed-gradient"
    static = True

    epsilon: float

    def __call__(self, model: Classifier, batch: Batch, logits: Tensor) -> Tensor:
        images = batch.images.detach().requires_grad_()
        (gradient,) = torch.autograd.grad(cross_entropy(model(images), batch.targets), images)
        return cross_entropy(model(batch.images + self.epsilon * gradient.sign()), batch.targets)
