"""Other people's models: their weights, architectures, labels and preprocessing."""

from ..models.ceilings import load_weights
from .architectures import Preprocessing
from .checkpoint import Checkpoint
from .foreign import Foreign
from .opening import open_checkpoint

__all__ = ["Checkpoint", "Foreign", "Preprocessing", "load_weights", "open_checkpoint"]
