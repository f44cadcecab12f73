"""A scenario: everything that decides the outcome of a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import PositiveInt, field_validator, model_validator

from ..agents import Attackers
from ..defenses.detectors import Auto, Detector
from ..defenses.repair import Repair, Unlearning
from ..defenses.training import Defense, NoDefense
from ..learning.datasets import Data
from ..learning.errors import InputError
from ..learning.models import Model, QuickCnn
from ..learning.settings import Settings
from ..learning.training import Training
from .documents import read_document, with_changes
from .protocols import Pooled, Protocol


class Audit(Settings):
    detectors: tuple[Detector, ...] = (Auto(),)
    """An empty list skips the audit."""
    repeats: PositiveInt = 1
    """Runs of each detector, from different seeds."""


class Scenario(Settings):
    seed: int = 3407
    control: bool = True
    """Also train the twin: the same shares, seed and recipe with no poison and no defense."""
    data: Data = Data()
    model: Model = QuickCnn()
    training: Training = Training()
    protocol: Protocol = Pooled()
    attackers: tuple[Attackers, ...] = ()
    defense: Defense = NoDefense()
    audit: Audit = Audit()
    repair: Repair | None = None
    """Applied after the audit, and before anything is scored. An empty table means unlearning."""

    @field_validator("repair", mode="before")
    @classmethod
    def _default_repair(cls, given: Any) -> Any:
        if given in ("none", {"kind": "none"}):  # TOML has no null for a study's grid to use
            return None
        return {"kind": Unlearning.kind} | given if isinstance(given, dict) else given

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        self.protocol.check(self)
        return self

    @model_validator(mode="after")
    def _check_repair(self) -> Self:
        if self.repair and self.repair.needs_trigger and not self.audit.detectors:
            raise InputError(f"repair: {self.repair.name} needs an audit to recover the trigger")
        return self

    @classmethod
    def load(cls, source: str | Path = "demo", changes: Mapping[str, Any] | None = None) -> Self:
        """Read a TOML file or a built-in scenario, and apply `changes` by dotted path."""
        return cls.parse(with_changes(read_document(source, "scenario"), changes or {}))

    def vary(self, changes: Mapping[str, Any]) -> Self:
        """A copy with `changes` by dotted path, such as `{"attackers.0.count": 10}`."""
        return self.parse(with_changes(self.model_dump(mode="json", exclude_unset=True), changes))

    def settle(self, device: torch.device) -> Self:
        """Fill in the defaults that depend on the hardware and the data."""
        return self.replace(training=self.training.settle(device, mirrors=self.data.mirrors))
