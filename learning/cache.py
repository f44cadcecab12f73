"""Finished work, kept by fingerprint in `$BACKFIRE_CACHE` or the user's cache folder."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from safetensors import SafetensorError

from .packing import S, load, save


def cache_folder() -> Path:
    return Path(os.environ.get("BACKFIRE_CACHE") or user_cache_path("backfire")).expanduser()


def cached(stage: str, key: str, form: type[S], compute: Callable[[], S]) -> S:
    """The stored value for `key`, computed first if it is missing or damaged.

    A process that wants a value which another is computing waits for it.
    """
    path = cache_folder() / stage / f"{key}.safetensors"
    with ExitStack() as stack:
        with suppress(OSError):  # an unwritable cache costs time, never a run
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with suppress(OSError, SafetensorError, ValueError, KeyError):
            return load(path, form)
        value = compute()
        try:
            save(path, value)
        except OSError as error:
            logging.getLogger("backfire").warning("not cached in %s: %s", path.parent, error)
        return value
