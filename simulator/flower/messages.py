"""What the server and the clients say to each other, and its form as Flower records."""

import torch
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from ...agents import Forgery
from ...learning.images import Images
from ...learning.models import Blueprint
from ...learning.packing import S, pack, unpack
from ...learning.settings import Settings
from ...learning.training import Job, Trained, Training
from ..scenario import Scenario


class Call(Settings):
    """Asks an agent for its contribution, or for the model that it is to train."""

    session: str
    scenario: Scenario


class Contribution(Settings):
    agent: int
    images: Images


class Handover(Settings):
    model: Forgery | None
    """None from an agent that is not the one to train."""


class Order(Settings):
    """Asks a worker to train."""

    session: str
    index: int
    job: Job
    blueprint: Blueprint
    training: Training
    seed: int
    pool_digest: str
    pool: Images | None = None
    """Sent only to a worker that does not hold it."""


class Delivery(Settings):
    index: int
    trained: Trained | None
    """None asks for the order again, with the pool."""


def to_records(value: Settings) -> RecordDict:
    text, tensors = pack(value)
    arrays = {name: Array(tensor.cpu().contiguous().numpy()) for name, tensor in tensors.items()}
    return RecordDict({"config": ConfigRecord({"json": text}), "arrays": ArrayRecord(arrays)})


def from_records(form: type[S], records: RecordDict) -> S:
    arrays = records.array_records["arrays"]
    tensors = {name: torch.from_numpy(array.numpy()) for name, array in arrays.items()}
    return unpack(form, str(records.config_records["config"]["json"]), tensors)
