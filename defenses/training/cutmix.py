import torch
from torch import Generator

from ...learning.settings import Fraction
from ...learning.training import Batch, Job, Transform
from .base import Defense, Pool, Train
from .defended import Defended


class CutMix(Defense):
    """Paste a box from one image into another, and mix their labels to match (Yun et al., 2019)."""

    kind = "cutmix"

    probability: Fraction = 0.5
    """The chance that a batch is mixed."""

    def fit(self, pool: Pool, train: Train) -> Defended:
        return pool.serve(*train([Job(transforms=(PasteBox(probability=self.probability),))]))


class PasteBox(Transform):
    kind = "paste-box"

    probability: Fraction

    def __call__(self, batch: Batch, rng: Generator) -> Batch:
        coin, area, *centre = torch.rand(4, generator=rng, device=rng.device)
        spans = []
        for side, middle in zip(batch.images.shape[2:], centre, strict=True):
            places = (torch.arange(side, device=rng.device) + 0.5) / side
            spans.append((places - middle).abs() < area.sqrt() / 2)
        box = spans[0][:, None] & spans[1] & (coin < self.probability)
        # The batch is already shuffled, so each image's neighbour is a random partner.
        images = torch.where(box, batch.images.roll(1, 0), batch.images)
        targets = batch.targets.lerp(batch.targets.roll(1, 0), box.float().mean())
        return batch._replace(images=images, targets=targets)
