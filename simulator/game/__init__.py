"""Attackers against a defender: measured payoffs, and what each side should do about them.

Exports load on first use, so that a table of payoffs is solved without importing torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
