"""Starts a simulated federation: on Ray, or in this process where Ray would only cost time."""

import copy
import logging
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fedrobust import protocol

# isort: split
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode
from flwr.supercore.task_identity import TaskIdentity

from fedrobust.clients.app import client_app
from fedrobust.config import Training
from fedrobust.parallel import cores
from fedrobust.progress import Cancelled
from fedrobust.strategies.app import Federation, server_app

_MOST_WORKERS = 8  # each holds its own copy of torch and the backbone


class LocalGrid:
    """Hands messages to a ClientApp in this process, one for each pull, as a `WatchedGrid` expects of its grid."""

    run = SimpleNamespace(run_id=1)

    def __init__(self, app: ClientApp, sites: int) -> None:
        TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1
        self._app, self._waiting = app, deque[Message]()
        self._contexts = {
            2 + site: Context(1, 2 + site, {protocol.SITE: site}, RecordDict(), {}) for site in range(sites)
        }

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
            return [Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, str(error)), reply_to=message)]


def worker_count(training: Training, sites: int) -> int:
    """0 for none: the sites then work in this process."""
    if training.ray_workers is None:
        return min(cores(), _MOST_WORKERS, sites) if sites > 1 else 0
    return min(training.ray_workers, sites)


def run_federation(
    sites: int, training: Training, scratch: Path, work: Callable[[Federation], None], verbose: bool = False
) -> None:
    """Run `work` in a ServerApp, beside `sites` nodes that find their settings in `scratch`."""
    logging.getLogger("flwr").setLevel(logging.INFO if verbose else logging.CRITICAL)
    if (workers := worker_count(training, sites)) or training.ray_address:
        from fedrobust.run.cluster import run_on_ray

        run_on_ray(sites, workers, training, scratch, work, verbose)
    else:
        grid: Any = LocalGrid(client_app(lambda _: scratch), sites)
        server_app(sites, work)(grid, Context(1, 0, {}, RecordDict(), {}))
