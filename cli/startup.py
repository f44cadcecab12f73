"""Starting and ending a command that needs torch, without the garbage collector's detours."""

import atexit
import gc
from importlib import import_module
from typing import Any

from typer.core import TyperCommand


class Heavy(TyperCommand):
    """A command that imports the simulator once its arguments are known to be in order."""

    def invoke(self, ctx: Any) -> Any:
        # Imports make half a million objects that live to the end. Searching them for garbage,
        # again and again as they grow and once more at exit, takes over a second.
        gc.disable()
        try:
            import_module("..simulator.runs", __package__)
        finally:
            gc.freeze()
            gc.enable()
        atexit.register(gc.freeze)
        return super().invoke(ctx)
