"""The ClientApp. Each node is an agent with a share of the data, and a worker that trains."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from ...agents import Forgery
from ...learning.devices import choose_device, torch_threads
from ...learning.errors import InputError
from ...learning.training import train
from ..cast import Agent, Cast
from ..scenario import Scenario
from .messages import (
    Call,
    Contribution,
    Delivery,
    Handover,
    Order,
    Presence,
    Report,
    Summons,
    encoder_of,
    from_records,
    to_records,
)
from .sessions import Session, join

client_app = ClientApp()


@client_app.query()
def contribute(message: Message, context: Context) -> Message:
    _, cast, agent = _called(message, context)
    with _blamed_on(f"{agent.name} failed to contribute"):
        reply = Contribution(agent=agent.number, images=cast.contribution(agent))
    return Message(to_records(reply), reply_to=message)


@client_app.train("outsourced")
def build(message: Message, context: Context) -> Message:
    session, cast, agent = _called(message, context)
    commission, model = replace(cast.commission, watcher=session.watcher), None
    with (
        _blamed_on(f"{agent.name} failed to train the model"),
        torch_threads(commission.training.threads or 1),
    ):
        if agent.attacker:
            model = agent.attacker.tactic(agent.attacker, commission)
        elif agent.number:
            model = Forgery.of(commission.train(cast.share(agent)))
    return Message(to_records(Handover(model=model)), reply_to=message)


@client_app.query("presence")
def introduce(message: Message, context: Context) -> Message:
    presence = Presence(agent=_number(context), node=message.metadata.dst_node_id)
    return Message(to_records(presence), reply_to=message)


@client_app.train("federated")
def train_locally(message: Message, context: Context) -> Message:
    summons, device = from_records(Summons, message.content), _device(context)
    session = join(summons.session)
    cast = session.cast = session.cast or Cast(Scenario.parse(json.loads(summons.scenario)), device)
    agent = cast.agents[_number(context)]
    with _blamed_on(f"{agent.name} failed in round {summons.briefing.round}"), torch_threads(1):
        update = session.workshop.update(agent, summons.briefing, device, session.watcher)
    report = to_records(Report(agent=agent.number, update=update), encoder_of(message.content))
    return Message(report, reply_to=message)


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
                device=_device(context),
                watcher=session.watcher,
            )
    return Message(to_records(Delivery(index=order.index, trained=trained)), reply_to=message)


def _called(message: Message, context: Context) -> tuple[Session, Cast, Agent]:
    call = from_records(Call, message.content)
    session = join(call.session)
    cast = session.cast = session.cast or Cast(call.scenario, _device(context))
    return session, cast, cast.agents[_number(context)]


def _number(context: Context) -> int:
    return int(context.node_config["partition-id"])


def _device(context: Context) -> torch.device:
    return choose_device(str(context.node_config.get("device", "auto")))


@contextmanager
def _blamed_on(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise RuntimeError(f"{what}: {type(error).__name__}: {error}") from error
