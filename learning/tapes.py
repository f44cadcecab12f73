"""A CPU's counterpart of a CUDA graph: the operations of one call, to be run again.

A third of a small model's step goes to Python, autograd and autocast. A tape holds only the
kernels that they ended up calling, so it gives the same bits for less. (`make_fx` would record
every view as well, and takes seconds to import.)
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

_UNREPEATABLE = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Tape(TorchDispatchMode):
    """Records what runs inside a `with` block. Tensors from before it are read where they lie."""

    def __init__(self) -> None:
        super().__init__()
        self._graph = graph = fx.Graph()
        self._view = cache(lambda method, *args: graph.call_method(method, args))
        self._constants: list[Any] = []
        self._made: dict[UntypedStorage, tuple[fx.Node, Tensor]] = {}
        self._repeatable = True

    def player(self, results: Any) -> Callable[[], Any] | None:
        """Runs the block again and gives its `results`. None if a value decided what ran."""
        self._graph.output(tree_map_only(Tensor, self._node, results))
        forward = fx.GraphModule({}, self._graph).forward
        return torch.no_grad()(partial(forward, *self._constants)) if self._repeatable else None

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # pyright: ignore
        kwargs = kwargs or {}
        if op.is_view or torch.Tag.inplace_view in op.tags or op.__name__ == "_unsafe_view.default":
            return op(*args, **kwargs)  # `_node` rebuilds any chain of views in one go
        self._repeatable &= _UNREPEATABLE.isdisjoint(op.tags)
        nodes, named_nodes = tree_map_only(Tensor, self._node, (args, kwargs))
        function, results = _call_quickest(op, args, kwargs)
        call = (self._constant(function), *nodes)
        node = self._graph.call_function(operator.call, call, named_nodes)
        if not op._schema.is_mutable:
            self._remember(results, node)
        return results if op._schema.returns else None

    def _remember(self, results: Any, node: fx.Node) -> None:
        if isinstance(results, Tensor):
            self._made[results.untyped_storage()] = node, results.detach()
        elif isinstance(results, tuple | list):
            for place, result in enumerate(results):
                self._remember(result, self._graph.call_function(operator.getitem, (node, place)))

    def _node(self, tensor: Tensor) -> fx.Node:
        """Where a replay finds this tensor."""
        if tensor.untyped_storage() not in self._made:
            return self._constant(tensor.detach())
        node, made = self._made[tensor.untyped_storage()]
        if tensor.dtype != made.dtype:
            self._repeatable &= tensor.itemsize == made.itemsize
            node = self._view("view", node, tensor.dtype)
        if _geometry(tensor) != _geometry(made):
            node = self._view("as_strided", node, *_geometry(tensor))
        return node

    def _constant(self, value: Any) -> fx.Node:
        self._constants.append(value)
        return self._graph.placeholder(f"constant_{len(self._constants)}")

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping the compiler would import it


def _call_quickest(op: Any, args: Any, kwargs: Any) -> tuple[Callable[..., Any], Any]:
    """Call through torch's compiled bindings if they fit: they hold Python's lock far less."""
    name = op.overloadpacket.__name__
    if name == "_to_copy" and kwargs.keys() <= {"dtype", "device", "layout"}:
        convert = operator.methodcaller("to", kwargs.get("dtype", args[0].dtype), copy=True)
        return lambda tensor, **_: convert(tensor), convert(args[0])
    for bindings in (torch._C._VariableFunctions, torch._C.TensorBase):
        if function := getattr(bindings, name, None):
            with suppress(TypeError):
                return function, function(*args, **kwargs)
    return op, op(*args, **kwargs)


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
