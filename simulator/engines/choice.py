"""The choice of an engine, and Ray's settings."""

import re
from importlib.util import find_spec
from typing import Annotated, Literal

from pydantic import Field, field_validator

from ...learning import limits
from ...learning.errors import InputError, unknown
from ...learning.settings import Settings


class Ray(Settings):
    """Ray, on a private instance that lasts as long as the work, or on a running cluster."""

    address: str | None = None
    """The cluster's head, as `HOST:PORT`. This machine has to be one of its nodes."""
    gpu_share: Annotated[float, Field(ge=0.01, le=1)] | None = None
    """The part of a GPU that each client, or each run of a study, is given."""

    @field_validator("address")
    @classmethod
    def _check_address(cls, given: str | None) -> str | None:
        match = re.fullmatch(r"[^\s/]+:(\d{1,5})", given or "")
        if given is not None and not (match and 0 < int(match[1]) < 1 << 16):
            raise InputError(f"should be HOST:PORT, as `ray start --head` prints it, not {given!r}")
        return given


Engine = Literal["local", "ray"] | Ray


def choose_engine(
    engine: str | Ray = "local", address: str | None = None, gpu_share: float | None = None
) -> Literal["local"] | Ray:
    """The engine that a name and its options stand for, if it is installed."""
    options = {"address": address, "gpu_share": gpu_share}
    if engine == "local":
        if any(value is not None for value in options.values()):
            raise InputError("--address and --gpu-share are Ray's options; add --engine ray")
        return "local"
    if engine != "ray" and not isinstance(engine, Ray):
        raise unknown("engine", engine, ("local", "ray"))
    if find_spec("ray") is None:
        raise InputError('the Ray engine is an extra: pip install ".[ray]" in Backfire\'s folder')
    return engine if isinstance(engine, Ray) else Ray.parse(options)


def check_workers(workers: int | None) -> None:
    if workers is not None and workers < 1:
        raise InputError(f"workers should be at least 1, not {workers}")
    limits.check_limit(workers or 1, limits.WORKERS, "workers")
