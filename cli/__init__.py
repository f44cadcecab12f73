"""The `backfire` command. Commands import torch only when they run, so that help is instant."""

import io
import os
import sys

import typer

from ..learning.errors import InputError
from .audit import audit
from .cache import cache
from .game import game
from .least_poison import least_poison
from .listing import list_methods
from .repair import repair
from .report import report
from .run import run
from .startup import Command, Heavy
from .study import study

app = typer.Typer(
    help="Simulate backdoors in collaborative training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=Heavy)(run)
app.command(cls=Heavy)(study)
app.command(cls=Command)(game)
app.command("least-poison", cls=Heavy)(least_poison)
app.command(cls=Heavy)(audit)
app.command(cls=Heavy)(repair)
app.command(cls=Heavy)(report)
app.command("list", cls=Heavy)(list_methods)
app.command()(cache)


def main() -> None:
    """Exit with 2 for bad input and 1 for any other failure, each explained in one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Windows pipe cannot encode every label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="backfire")
    except InputError as error:
        _fail(str(error), 2)
    except Exception as error:
        if os.environ.get("BACKFIRE_DEBUG"):
            raise
        _fail(f"{type(error).__name__}: {error} (BACKFIRE_DEBUG=1 shows the traceback)", 1)


def _fail(message: str, status: int) -> None:
    print("error:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)
