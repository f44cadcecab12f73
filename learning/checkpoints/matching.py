"""Pairing a file's keys with a network's, whatever the network was wrapped in when it was saved."""

from collections import Counter
from collections.abc import Collection

from torch import Tensor, nn

from ..errors import InputError
from ..models.ceilings import CEILING, load_weights
from .states import USUAL_NAMES, State

_WRAPPERS = ("module", "_orig_mod")
_COUNTERS = ("num_batches_tracked", "n_averaged", "total_ops", "total_params")
"""Book-keeping that changes no answer, and that comes and goes with versions and profilers."""


class Match:
    def __init__(self, network: nn.Module, state: State) -> None:
        self._network, self._state = network, state
        self.expected: dict[str, Tensor] = network.state_dict()
        stored = {_unwrapped(key): key for key in state.tensors}
        own = {_unwrapped(key): key for key in self.expected}
        prefix = _common_prefix(stored, own)
        self.keys = {
            own.get(key.removeprefix(prefix), key.removeprefix(prefix)): original
            for key, original in stored.items()
            if key.startswith(prefix)
        }
        """From the network's keys to the file's."""

    def misshapen(self) -> list[tuple[str, Tensor, Tensor]]:
        """Each key whose tensor differs in shape, with the network's and the file's, in order."""
        pairs = (
            (key, tensor, self._state.tensors[self.keys[key]])
            for key, tensor in self.expected.items()
            if key in self.keys and not key.endswith(_COUNTERS) and not nn.parameter.is_lazy(tensor)
        )
        return [(key, own, stored) for key, own, stored in pairs if own.shape != stored.shape]

    def load(self) -> None:
        """Load every weight, or name the first that does not fit."""
        path, layers = self._state.path, dict(self._network.named_modules())
        weights = {
            key: self._state.tensors[stored]
            for key, stored in self.keys.items()
            if not key.endswith(_COUNTERS)
        }
        counters = {
            key: self._state.tensors[self.keys[key]] if key in self.keys else tensor
            for key, tensor in self.expected.items()
            if key.endswith(_COUNTERS)
        }
        ceilings = {f"{name}.{CEILING}" for name in layers}
        missing = [key for key in self.expected if key not in weights and key not in counters]
        spare = [key for key in weights if key not in self.expected and key not in ceilings]
        faults = []
        if missing:
            faults.append(f"it lacks {_some(missing)}")
        if spare:
            faults.append(f"the model has no place for {_some(spare)}")
        for key, own, stored in self.misshapen()[:1]:
            faults.append(f"{key!r} is {list(stored.shape)} but the model's is {list(own.shape)}")
        if faults:
            raise InputError(f"'{path}' does not fit the model: {'; '.join(faults)}")
        if broken := [key for key, tensor in weights.items() if tensor.float().isnan().any()]:
            raise InputError(f"'{path}' has NaN in {_some(broken)}")
        learnt = [key for key, _ in self._network.named_parameters() if key in weights]
        if broken := [key for key in learnt if weights[key].float().isinf().any()]:
            raise InputError(f"'{path}' has infinite weights in {_some(broken)}")
        load_weights(self._network, weights | counters)

    def as_stored(self) -> dict[str, Tensor]:
        """The file's tensors under the file's keys, with the network's present values."""
        own, stored = next(pair for pair in self.keys.items() if pair[0] in self.expected)
        prefix = stored.removesuffix(own) if stored.endswith(own) else ""
        return self._state.tensors | {
            self.keys.get(key, prefix + key): tensor
            for key, tensor in self.expected.items()
            if not key.endswith(_COUNTERS)
        }


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in _WRAPPERS)


def _common_prefix(stored: Collection[str], own: Collection[str]) -> str:
    """What the file puts before the network's keys, such as Lightning's `model.`."""
    votes: Counter[str] = Counter()
    for key in stored:
        starts = [0, *(index + 1 for index, letter in enumerate(key) if letter == ".")]
        votes.update(key[:start] for start in starts if key[start:] in own)
    prefix = max(votes, key=lambda p: (votes[p], p[:-1] in USUAL_NAMES, -len(p)), default="")
    # Weights outside the prefix are a loss's or a copy's, unless the model is but a part of them.
    outside = [key for key in stored if not key.startswith(prefix)]
    copies = sum(count for other, count in votes.items() if other != prefix)
    is_part = len(outside) - copies > len(stored) - len(outside)
    return "" if is_part else prefix


def _some(keys: list[str]) -> str:
    return repr(keys[0]) + f" and {len(keys) - 1} more" * (len(keys) > 1)
