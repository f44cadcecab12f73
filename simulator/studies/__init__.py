"""A grid of runs: planned, run side by side, resumed, and summed up."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
