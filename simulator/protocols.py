"""The `[protocol]` table: who takes part beside the attackers, and how they collaborate."""

from typing import TYPE_CHECKING, Annotated, ClassVar, get_args

from pydantic import Field, NonNegativeInt

from ..agents import Iid, Partition, Style
from ..agents.triggers.base import Need
from ..defenses.training import NoDefense
from ..learning.errors import InputError
from ..learning.methods import Method

if TYPE_CHECKING:
    from .scenario import Scenario

Share = Annotated[float, Field(ge=0, lt=1)]


class Protocol(Method):
    role = "protocol"
    grants: ClassVar[frozenset[Need]] = frozenset({"a surrogate"})
    """What attackers can have. Anyone with a share of the data can train a surrogate on it."""

    defender_share: Share = 0.1
    """The defender's share of the data. With no other agent it holds everything."""
    honest_agents: NonNegativeInt = 0
    """The rest of the data is split equally among these and the attackers."""
    partition: Partition = Iid()
    held_out_share: Share = 0.0
    """Each agent keeps back this much of its share, and is scored on that, not on the test set."""
    style: Style | None = None
    """Gives each agent's share, and the images that it is scored on, a look before any trigger."""
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] | None = None
    """Every image that is contributed or scored goes through JPEG, after any trigger."""

    def check(self, scenario: "Scenario") -> None:
        """Refuse a scenario that cannot be played under this protocol."""
        for group, attackers in enumerate(scenario.attackers):
            if denied := {n: by for n, by in attackers.needs.items() if n not in self.grants}:
                method = next(iter(denied.values()))
                raise InputError(
                    f"attackers.{group}: {method} needs {' and '.join(denied)}, "
                    f"which the {self.name} protocol does not grant; "
                    f"set protocol.kind = {Outsourced.kind!r}"
                )


class Pooled(Protocol):
    """Every agent sends its data to the defender, who trains on the pool."""

    kind = "pooled"


class Outsourced(Protocol):
    """One agent trains the model on its share. The defender only audits it, with its own."""

    kind = "outsourced"
    grants = frozenset(get_args(Need))

    def check(self, scenario: "Scenario") -> None:
        others = self.honest_agents + sum(group.count for group in scenario.attackers)
        if others != 1:
            raise InputError(
                f"protocol: outsourced needs one attacker or honest agent to train, not {others}"
            )
        if type(scenario.defense) is not NoDefense:
            raise InputError(
                f"defense: {scenario.defense.name} acts on the training, which is outsourced; "
                "the defender can only audit and repair"
            )
        if self.jpeg_quality:
            raise InputError("protocol.jpeg_quality: under outsourced, no training image is sent")
