"""Flower's error codes and texts, a grid with no Ray, and the start of a simulation."""

import copy
import uuid
from collections import deque
from collections.abc import Iterable
from queue import Queue
from threading import Event
from types import SimpleNamespace
from typing import Any

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity

from fedrobust.compat.names import replaced
from fedrobust.core.progress import Cancelled
from fedrobust.core.text import one_line

QUEUE_MESSAGES = "flwr.server.superlink.fleet.vce.vce_api:add_messages_to_queue"
_MOST_ERROR_TEXT = 500
_POLL_SECONDS = 0.1  # as Flower's


def error_text(reply: Message) -> str:
    """The last word of a client's traceback, as one printable line."""
    reason = (reply.error.reason or "no reason given").rsplit("Message: ", 1)[-1].removesuffix("'>")
    return one_line(reason[-_MOST_ERROR_TEXT:], _MOST_ERROR_TEXT)


def worker_died(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == ErrorCode.UNKNOWN


def failure(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)


def app_refused(message: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.INVALID_FAB, reason), reply_to=message)


def _queue_messages(state: Any, queue: Queue[Message], _nodes: object, stop: Event) -> None:
    """Flower's own goes through all messages for each node, idle ones too, so its time grows as the nodes' square."""
    while not stop.wait(_POLL_SECONDS):
        with state.lock:
            stored = [message.metadata for message in state.message_ins_store.values()]
        for node in [each.dst_node_id for each in stored if not each.delivered_at]:
            for message in state.get_message_ins(node_id=node, limit=1):
                queue.put(message)


def simulate_on_ray(server: ServerApp, client: ClientApp, nodes: int, resources: dict[str, Any]) -> None:
    from flwr.simulation import run_simulation

    with replaced(QUEUE_MESSAGES, _queue_messages):
        run_simulation(server, client, nodes, backend_config={"client_resources": resources})


class LocalGrid:
    """Hands messages to a ClientApp in this process, one for each pull."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app: ClientApp, contexts: Iterable[Context]) -> None:
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self._app = app
        self._waiting = deque[Message]()
        self._contexts = {each.node_id: each for each in contexts}

    def get_node_ids(self) -> list[int]:
        return list(self._contexts)

    def push_messages(self, messages: list[Message]) -> list[str]:
        for message in messages:
            vars(message.metadata)["_message_id"] = uuid.uuid4().hex
        self._waiting += messages
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, _message_ids: Iterable[str]) -> list[Message]:
        message = self._waiting.popleft()
        try:
            return [self._app(copy.deepcopy(message), self._contexts[message.metadata.dst_node_id])]
        except (Cancelled, OSError):
            raise
        except Exception as error:  # as on Ray, a site's failure is its reply
            return [failure(message, str(error))]
