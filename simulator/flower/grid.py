"""A Flower `Grid` whose nodes are threads of this process."""

import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from queue import SimpleQueue

import torch
from flwr.app import Context, Message, Metadata, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from ...learning.devices import keep_to_one_thread

_RUN_ID = _SERVER_ID = 1
_FIRST_NODE_ID = 2


class LocalGrid(Grid):
    """Runs one client at a time on each of `devices`; name a device twice for two workers.

    A client's exception is raised in the server, so a failed client never passes for a quiet one.
    """

    def __init__(self, client_app: ClientApp, nodes: int, devices: list[torch.device]) -> None:
        if TaskIdentity._run_id is None:  # no message can be made without one
            TaskIdentity.task_id = TaskIdentity.run_id = _RUN_ID
            TaskIdentity.node_id = _SERVER_ID
        self._client_app = client_app
        self._run = Run.create_empty(_RUN_ID)
        self._states = {_FIRST_NODE_ID + index: RecordDict() for index in range(nodes)}
        self._idle: SimpleQueue[tuple[torch.device, torch.cuda.Stream | None]] = SimpleQueue()
        for device in devices:
            shared_gpu = device.type == "cuda" and devices.count(device) > 1
            self._idle.put((device, torch.cuda.Stream(device) if shared_gpu else None))
        self._threads = ThreadPoolExecutor(len(devices), "client", keep_to_one_thread)
        self._replies: dict[str, Future[Message]] = {}

    def serve(self, server_app: ServerApp) -> None:
        """Run the server to its end, leaving no client at work."""
        try:
            server_app(self, Context(_RUN_ID, _SERVER_ID, {}, RecordDict(), {}))
        finally:
            self.close()

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        torch.set_num_threads(torch.get_num_threads())  # the workers changed new threads' default

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> list[int]:
        return list(self._states)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pending = {
            message.metadata.message_id: self._threads.submit(self.deliver, message)
            for message in map(_numbered, messages)
        }
        self._replies |= pending
        return list(pending)

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        done = [key for key in message_ids if key in self._replies and self._replies[key].done()]
        return [self._replies.pop(key).result() for key in done]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        messages = list(messages)
        if len(messages) == 1:
            # A second team of OpenMP threads would slow both, so a lone job uses the caller's.
            return [self.deliver(_numbered(messages[0]))]
        return [self._replies.pop(key).result(timeout) for key in self.push_messages(messages)]

    def deliver(self, message: Message) -> Message:
        """Have the addressed node answer a message."""
        node = message.metadata.dst_node_id
        with self._device() as device:
            config = {
                "partition-id": node - _FIRST_NODE_ID,
                "num-partitions": len(self._states),
                "device": str(device),
            }
            return self._client_app(message, Context(_RUN_ID, node, config, self._states[node], {}))

    @contextmanager
    def _device(self) -> Iterator[torch.device]:
        """An idle worker's device. Workers that share a GPU each have a stream, to overlap."""
        device, stream = worker = self._idle.get()
        try:
            with torch.cuda.stream(stream) if stream else nullcontext():
                yield device
        finally:
            self._idle.put(worker)


def _numbered(message: Message) -> Message:
    """The message with an id, which Flower offers no way to set."""
    sent = message.metadata
    metadata = Metadata(
        run_id=sent.run_id,
        message_id=uuid.uuid4().hex,
        src_node_id=sent.src_node_id,
        dst_node_id=sent.dst_node_id,
        reply_to_message_id="",
        group_id=sent.group_id,
        created_at=sent.created_at,
        ttl=sent.ttl,
        message_type=sent.message_type,
    )
    return Message(content=message.content, metadata=metadata)  # pyright: ignore[reportCallIssue]
