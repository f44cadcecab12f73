"""The ClientApp. Each node is an agent with a share of the data, and a worker that trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from ...learning.devices import choose_device
from ...learning.errors import InputError
from ...learning.training import train
from ..cast import Cast
from .messages import Call, Contribution, Delivery, Order, from_records, to_records
from .sessions import join

client_app = ClientApp()


@client_app.query()
def contribute(message: Message, context: Context) -> Message:
    call = from_records(Call, message.content)
    session = join(call.session)
    cast = session.cast = session.cast or Cast(call.scenario)
    agent = cast.agents[int(context.node_config["partition-id"])]
    with _blamed_on(f"{agent.name} failed to contribute"):
        reply = Contribution(agent=agent.number, images=cast.contribution(agent))
    return Message(to_records(reply), reply_to=message)


@client_app.train()
def work(message: Message, context: Context) -> Message:
    order = from_records(Order, message.content)
    session = join(order.session)
    if order.pool is not None:
        session.pools = {order.pool_digest: order.pool}
    trained = None
    if order.pool_digest in session.pools:
        with _blamed_on(f"job {order.job.name!r} failed in round {message.metadata.group_id}"):
            trained = train(
                order.job,
                session.pools[order.pool_digest],
                order.blueprint,
                order.training,
                seed=order.seed,
                device=choose_device(str(context.node_config.get("device", "auto"))),
                watcher=session.watcher,
            )
    return Message(to_records(Delivery(index=order.index, trained=trained)), reply_to=message)


@contextmanager
def _blamed_on(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise RuntimeError(f"{what}: {type(error).__name__}: {error}") from error
