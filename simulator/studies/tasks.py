"""One run of a study, as it travels to a worker and is carried out there."""

import json
import pickle
import re
import traceback
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple, Self

from filelock import Timeout

from ...learning.errors import InputError
from ...learning.methods import load_reference
from ...learning.packing import pack
from ..runs import run
from ..scenario import Scenario
from .definition import Point
from .store import Slot


class Task(NamedTuple):
    slot: Slot
    scenario: bytes
    """By cloudpickle, which takes a notebook's classes along. It is never stored."""
    from_files: tuple[str, ...]
    """The `FILE.py:Name` kinds, whose modules have to be loaded first."""
    data_digest: str
    patient: bool = False
    """Whether to wait for another process that is on the same run."""

    @classmethod
    def of(cls, slot: Slot, point: Point, data_digest: str) -> Self:
        import cloudpickle

        try:
            sent = cloudpickle.dumps(point.scenario)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"{point.name}: a method cannot go to a worker: {error}") from None
        kinds = re.findall(r'"kind": ("[^"]*\.py:[^"]*")', pack(point.scenario)[0])
        return cls(slot, sent, tuple(map(json.loads, kinds)), data_digest)


def carry_out(task: Task, device: str) -> bool:
    """Finish the run. False if another process is on it."""
    slot = task.slot
    try:
        held = slot.lock().acquire(blocking=task.patient)
    except Timeout:
        return False
    with held:
        if slot.result():
            return True
        slot.log.parent.mkdir(parents=True, exist_ok=True)
        with (
            slot.log.open("w", 1, "utf-8", "replace") as log,
            redirect_stdout(log),
            redirect_stderr(log),
        ):
            try:
                slot.fill(lambda folder: run(_received(task), out=folder, device=device, workers=1))
            except BaseException as error:
                traceback.print_exc()
                # In words: the parent may have no way to rebuild a user's own exception.
                name = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                raise RuntimeError(f"{name}{error}") from None
        if not slot.log.stat().st_size:
            slot.log.unlink()
    return True


def _received(task: Task) -> Scenario:
    for reference in task.from_files:
        load_reference(reference)
    try:
        scenario: Scenario = pickle.loads(task.scenario)
    except ModuleNotFoundError as error:
        if not task.from_files:
            raise
        raise InputError("a method's file was edited after the study began") from error
    if scenario.data.load().digest != task.data_digest:
        raise InputError("the data changed after the study began")
    return scenario
