"""Games as PettingZoo environments, played in the simulator or replayed from a table.

Exports load on first use, so that a table is replayed without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
