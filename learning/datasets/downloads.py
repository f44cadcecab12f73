"""The one way in which a published dataset is fetched, converted and kept."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, redirect_stdout, suppress
from http.client import HTTPException
from pathlib import Path

from filelock import FileLock

from ..cache import data_folder
from ..errors import InputError
from .arrays import read_npz
from .dataset import Dataset
from .samples import write_npz


def downloaded(
    name: str, files: Mapping[str, str], convert: Callable[..., Dataset], subfolder: str = ""
) -> Dataset:
    """Fetch `files`, which maps addresses to MD5 sums, and keep `convert(*paths)` as `name.npz`.

    A file that is already there is checked and not fetched. Other processes wait for this one.
    """
    folder = data_folder()
    copy = folder / f"{name}.npz"
    with ExitStack() as stack:
        with suppress(OSError):  # a shared folder may be read-only, and still hold the files
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / f".{name}.lock"))
        if copy.is_file():
            return read_npz(copy)
        stack.enter_context(redirect_stdout(sys.stderr))  # stdout is for `--json`
        try:
            dataset = convert(*(_fetched(*file, folder / subfolder) for file in files.items()))
        except (OSError, RuntimeError, HTTPException) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(
                f"cannot download {name} ({cause}); put {', '.join(files)} in "
                f"'{folder / subfolder}', or set BACKFIRE_DATA to a folder that has {copy.name}"
            ) from None
        try:
            write_npz(copy, dataset)
        except OSError as error:
            logging.getLogger("backfire").warning("%s is not kept: %s", copy, error)
        return dataset


def _fetched(address: str, md5: str, folder: Path) -> Path:
    from torchvision.datasets.utils import download_url

    download_url(address, folder, md5=md5)
    return folder / address.rpartition("/")[2]
