"""The `[protocol]` table: who takes part beside the attackers, and how they collaborate."""

from typing import Annotated

from pydantic import Field, NonNegativeInt

from ..agents import Iid, Partition, Style
from ..learning.methods import Method

Share = Annotated[float, Field(ge=0, lt=1)]


class Protocol(Method):
    role = "protocol"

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


class Pooled(Protocol):
    """Every agent sends its data to the defender, who trains on the pool."""

    kind = "pooled"
