"""Numbering a Grid's nodes in a way that lasts from run to run, as their random ids do not."""

import time
import warnings
from collections.abc import Sequence

from flwr.app import ConfigRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from ...learning.errors import InputError

_ACTION = "backfire_identify"
_KEY = "partition-id"
_POLL_SECONDS = 0.1


def identify(app: ClientApp) -> ClientApp:
    """Make a ClientApp tell `AggregatorStrategy` its `partition-id`, and return it."""

    @app.query(_ACTION)
    def answer(message: Message, context: Context) -> Message:
        config = ConfigRecord({_KEY: int(context.node_config[_KEY])})
        return Message(RecordDict({"config": config}), reply_to=message)

    return app


def roll_call(grid: Grid, expected: int, timeout: float) -> dict[int, int]:
    """Wait for the nodes, and give each client's node. Without `identify`, ids set the order."""
    deadline = time.monotonic() + timeout
    while len(nodes := sorted(grid.get_node_ids())) < expected:
        if time.monotonic() > deadline:
            raise RuntimeError(f"only {len(nodes)} of {expected} nodes joined in {timeout:g} s")
        time.sleep(_POLL_SECONDS)
    if len(nodes) > expected:
        raise InputError(f"the strategy expects {expected} nodes, but the grid has {len(nodes)}")
    try:  # one first, since Flower logs a traceback for each node that cannot answer
        known = _ask(grid, nodes[:1], timeout)
    except ValueError:  # a grid in this process raises what its client raised
        known = {}
    if not known:
        warnings.warn(
            "clients are numbered by their node ids, which Flower draws anew for each run; "
            "call identify(client_app) to make a seed repeat",
            stacklevel=1,
        )
        return dict(enumerate(nodes))
    known |= _ask(grid, nodes[1:], timeout)
    if len(known) < len(nodes):
        raise RuntimeError(f"{len(nodes)} nodes gave only {len(known)} distinct values of {_KEY}")
    return dict(sorted(known.items()))


def _ask(grid: Grid, nodes: Sequence[int], timeout: float) -> dict[int, int]:
    questions = [Message(RecordDict(), node, f"{MessageType.QUERY}.{_ACTION}") for node in nodes]
    known = {}
    for reply in grid.send_and_receive(questions, timeout=timeout):
        config = None if reply.has_error() else reply.content.config_records.get("config")
        if config and isinstance(number := config.get(_KEY), int):
            known[number] = reply.metadata.src_node_id
    return known
