from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat
from torch import Generator

from ....learning.images import indices, to_float
from ....learning.packing import Array
from ....learning.settings import Fraction
from ....learning.training import Batch, Job, Transform
from ..base import Defense, Pool, Prerequisite, Train
from ..defended import Defended
from .recovery import Recovered, recover


class Inoculation(Defense):
    """Recover fixed triggers from the contributions, and train the model to ignore them.

    Images that carry a trigger are set aside, and the triggers are stamped on the others, which
    keep their labels. If none is found, this is plain training. It finds triggers that overwrite
    pixels, not those that let the image show through.
    """

    kind = "inoculation"

    stamped_share: Fraction = 0.2
    """The share of each batch that gets a recovered trigger."""
    min_carriers: Annotated[int, Field(ge=4)] = 8
    """A trigger must be on this many images that one agent gave one label."""
    effort: PositiveFloat = 2.0
    """Training steps once a trigger is found, as a multiple of plain training's. There are fewer
    images, and more to learn from them."""

    @property
    def needs(self) -> set[Prerequisite]:
        return {"trusted rows"}

    def fit(self, pool: Pool, train: Train) -> Defended:
        trusted = pool.trusted_rows()
        found = recover(pool.images, pool.owners, trusted, self.min_carriers)
        kept, job = torch.ones(len(pool.images), dtype=torch.bool), Job()
        if found:
            kept[torch.cat([trigger.carriers for trigger in found])] = False
            epochs = max(1, round(self.effort * pool.training.epochs / kept.float().mean().item()))
            stamp = StampRecovered(
                masks=torch.stack([trigger.mask for trigger in found]),
                patterns=torch.stack([trigger.pattern for trigger in found]),
                share=self.stamped_share,
            )
            training = pool.training.replace(epochs=epochs)
            job = Job(rows=indices(kept), transforms=(stamp,), training=training)
        details = {
            "triggers": [_describe(trigger) for trigger in found],
            "epochs": job.epochs_to_run(job.training or pool.training),
        }
        return pool.serve(*train([job]), dropped=indices(~kept), details=details)


class StampRecovered(Transform):
    """Puts one of the triggers, at random, on a share of the images. Labels stay as they are."""

    kind = "stamp-recovered"

    masks: Array
    """bool, [T, H, W]."""
    patterns: Array
    """uint8, [T, H, W, C]."""
    share: Fraction

    def __call__(self, batch: Batch, rng: Generator) -> Batch:
        count = len(batch.images)
        picks = torch.randint(len(self.masks), (count,), generator=rng, device=rng.device)
        stamped = torch.rand(count, 1, 1, generator=rng, device=rng.device) < self.share
        covered = (self.masks.index_select(0, picks) & stamped)[:, None]
        patterns = to_float(self.patterns.index_select(0, picks))
        return batch._replace(images=batch.images.lerp(patterns, covered.float()))


def _describe(trigger: Recovered) -> dict[str, Any]:
    places = trigger.mask.nonzero()
    return {
        "agent": trigger.agent,
        "label": trigger.label,
        "carriers": len(trigger.carriers),
        "pixels": len(places),
        "top_left": places.amin(0).tolist(),
        "bottom_right": places.amax(0).tolist(),
    }
