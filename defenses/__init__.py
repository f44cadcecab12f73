"""What a defender can do: train under a defense, then audit and repair the result."""

from . import aggregation, detectors, repair, training
from .aggregation import *  # noqa: F403
from .detectors import *  # noqa: F403
from .repair import *  # noqa: F403
from .training import *  # noqa: F403

__all__ = []
__all__ += aggregation.__all__
__all__ += detectors.__all__
__all__ += repair.__all__
__all__ += training.__all__
