"""The agents of a run: who holds which images, and what attackers do to theirs."""

from . import styles, triggers
from .attackers import Attacker, Attackers
from .labels import LabelPolicy
from .partitions import Dirichlet, Iid, Partition
from .styles import *  # noqa: F403
from .triggers import *  # noqa: F403

__all__ = ["Attacker", "Attackers", "Dirichlet", "Iid", "LabelPolicy", "Partition"]
__all__ += styles.__all__
__all__ += triggers.__all__
