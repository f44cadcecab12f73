"""One run, from a scenario to a stored result."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

from ..defenses.detectors import Detector
from ..defenses.detectors.auditing import check_clean_images, frozen_copy
from ..defenses.detectors.cso import WithCso
from ..defenses.detectors.probe import Probe
from ..defenses.training import Defense
from ..learning.devices import choose_device, describe_device, torch_threads
from ..learning.errors import InputError
from ..learning.files import new_folder
from ..learning.training import Epoch
from .aftercare import audit_step, repair_step, served_digest
from .cast import Cast
from .metrics import defender_payoff
from .results import RepairRecord, Result
from .rounds import RoundRecord
from .scenario import Scenario
from .scoring import Scorer


def run(
    scenario: Scenario | str | Path = "demo",
    *,
    out: str | Path | None = None,
    device: str = "auto",
    workers: int | None = None,
    on_metrics: Callable[[dict[str, float]], None] | None = None,
) -> Result:
    """Play a scenario, or the one that a file or built-in name holds, and store the result.

    `out` is the new folder to write, by default one under `runs/`. `on_metrics` gets flat numbers
    after each epoch or round, such as `{"epoch": 1, "model/loss": 1.9, "model/accuracy": 0.3}`.
    """
    started = time.perf_counter()
    if not isinstance(scenario, Scenario):
        scenario = Scenario.load(scenario)
    if workers is not None and workers < 1:
        raise InputError(f"workers should be at least 1, not {workers}")
    folder = new_folder(out)
    chosen = choose_device(device)
    cast = prepare(scenario, chosen)

    # Imported late so that bad input is refused without waiting for Flower.
    from .flower.apps import play, worker_devices

    def on_epoch(record: Epoch | RoundRecord) -> None:
        if on_metrics:
            on_metrics(record.numbers())

    with torch_threads(cast.scenario.training.threads or 1):
        devices = worker_devices(chosen, workers, spread=":" not in str(device))
        fitted, twin = play(cast, devices, on_epoch)
        defended = fitted.defended
        scores = Scorer(cast, defended, twin, chosen, fitted.rounds).scores()
        audit, record = tuple(audit_step(cast, defended, chosen)), None
        if scenario.repair:
            before, repaired = scores, repair_step(cast, defended, audit, chosen)
            if repaired:
                defended = repaired
                scores = Scorer(cast, repaired, twin, chosen, fitted.rounds).scores()
                scores = scores.replace(defense=before.defense)
            again = audit_step(cast, repaired, chosen, "second audit") if repaired else ()
            record = RepairRecord.of(scenario.repair.name, bool(repaired), before, tuple(again))
    result = Result(
        **dict(scores),
        defender_payoff=defender_payoff(outcome.payoff for outcome in scores.attackers),
        audit=audit,
        repair=record,
        classes=cast.dataset.classes,
        pool_images=cast.pool_size,
        model_sha256=served_digest(defended),
        device=describe_device(chosen),
        training_seconds=fitted.seconds,
        seconds=time.perf_counter() - started,
        scenario=cast.scenario.model_dump(mode="json", exclude_none=True),
        history=fitted.history,
        rounds=fitted.rounds,
    )
    return result.store(folder, defended)


def prepare(scenario: Scenario, device: torch.device) -> Cast:
    """Load the data and deal it out, refusing what could only fail after training."""
    cast = Cast(scenario.settle(device), device)
    _check_needs(cast)
    for detector in scenario.audit.detectors:
        try:
            _check_detector(detector, cast)
        except InputError as error:
            raise InputError(f"audit: {error}") from None
    return cast


def _check_needs(cast: Cast) -> None:
    defense, repair = cast.scenario.defense, cast.scenario.repair
    defender, *others = cast.agents
    needs = defense.needs if isinstance(defense, Defense) else ()
    if "other agents" in needs and not others:
        raise InputError(f"defense: {defense.name} needs an agent beside the defender; add one")
    if "trusted rows" in needs and not len(defender.rows):
        raise InputError(f"defense: {defense.name} needs a protocol.defender_share above 0")
    if repair and not len(defender.rows):
        raise InputError(f"repair: {repair.name} needs a protocol.defender_share above 0")


def _check_detector(detector: Detector, cast: Cast) -> None:
    blueprint = cast.blueprint
    whole = "in the dataset's training images; labels should count from 0, with no gap"
    own = "in the defender's share; raise protocol.defender_share or set audit.detectors = []"
    for images, advice in ((cast.dataset.train, whole), (cast.share(cast.agents[0]), own)):
        try:
            check_clean_images(detector, images, blueprint.classes)
        except InputError as error:
            raise InputError(f"{error} {advice}") from None
    if isinstance(detector, WithCso) and detector.layer:
        Probe(frozen_copy(blueprint.build()), torch.zeros(1, *blueprint.shape), detector.layer)
