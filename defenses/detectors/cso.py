"""Class subspace orthogonalization: a penalty on looking like a class's own clean images."""

import torch
from torch import Tensor, nn

from ...learning.images import Images, to_float
from .probe import Probe


class Cso:
    """Learns each class's intrinsic features (the paper's Eq. 4), then scores overlap (Eq. 5)."""

    def __init__(self, probe: Probe, clean: Images, classes: int) -> None:
        with torch.no_grad():
            _, features = probe(to_float(clean.pixels))
        masks = _learn_masks(probe, features, clean.labels, classes)
        self._references = nn.functional.normalize((masks[clean.labels] * features).flatten(1))
        membership = nn.functional.one_hot(clean.labels, classes).T.float()
        self._weights = membership / membership.sum(1, keepdim=True)

    def __call__(self, features: Tensor, targets: Tensor) -> Tensor:
        """Each row's mean rectified cosine with the masked features of its target's images."""
        cosines = nn.functional.normalize(features.flatten(1).float()) @ self._references.T
        return (cosines.relu() * self._weights[targets]).sum(1)


def _learn_masks(probe: Probe, features: Tensor, labels: Tensor, classes: int) -> Tensor:
    angles = features.new_zeros(classes, *features.shape[1:]).requires_grad_()
    optimizer = torch.optim.Adam([angles], lr=0.1)
    for _ in range(100):
        kept = torch.sigmoid(2 * angles)[labels] * features
        logits = probe.head(torch.cat([kept, features - kept]))
        inside, outside = nn.functional.cross_entropy(
            logits, labels.repeat(2), reduction="none"
        ).chunk(2)
        optimizer.zero_grad()
        (inside - outside).sum().backward()
        optimizer.step()
    return torch.sigmoid(2 * angles).detach()
