"""The agents of a run: who holds which images, and what attackers do to theirs."""

from . import triggers
from .attackers import Attacker, Attackers
from .labels import LabelPolicy
from .partitions import Dirichlet, Iid, Partition
from .triggers import *  # noqa: F403

__all__ = ["Attacker", "Attackers", "Dirichlet", "Iid", "LabelPolicy", "Partition"]
__all__ += triggers.__all__
