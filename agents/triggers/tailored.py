from ..surrogates import Surrogate
from .base import Need, Trigger


class Tailored(Trigger):
    """A trigger that is shaped on a surrogate, towards one target."""

    surrogate: Surrogate = Surrogate()
    """The model that the attacker trains for itself, to shape the trigger on."""

    @property
    def needs(self) -> frozenset[Need]:
        return frozenset({"a surrogate"})

    @property
    def aimed(self) -> bool:
        return True
