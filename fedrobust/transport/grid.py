"""The nodes of a run: waiting for them, learning which site each is, and watching their replies."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any, NamedTuple

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedrobust.compat.flower import error_text, worker_died
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import check_cancelled, stage
from fedrobust.transport import protocol

_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.5
_IN_FLIGHT = 64  # Flower holds a copy of the bank for each message that it has been given
_START_SECONDS = 600
_TITLES = {
    "query": "starting the sites",
    "query.prepare": "sites are checking their labels",
    "train": "sites are training",
    "evaluate": "sites are calibrating",
}


class WorkerDied(FedRobustError):
    """Ray never replaces a dead worker, and healthy sites would fail in its place, so nothing can go on."""


class Answers(NamedTuple):
    """By site: the replies to a query, and what went wrong at each of the other sites."""

    replies: dict[int, RecordDict]
    failures: dict[int, str]


class WatchedGrid:
    """A grid whose waits show progress, and end on Ctrl-C and, `on_ray`, at a dead worker. It counts the bytes sent."""

    def __init__(self, grid: Grid, on_ray: bool, between_looks: Callable[[], object] = lambda: None) -> None:
        self._grid = grid
        self._on_ray = on_ray
        self._between_looks = between_looks
        self.label = ""
        self.nodes: dict[int, int] = {}  # node ids by site number
        self.bytes_down = 0
        self.bytes_up = 0
        self.unanswered = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        messages = list(messages)
        replies = list[Message]()
        if not messages:
            return replies
        self.bytes_down += sum(map(_size, messages))
        started = time.monotonic()
        unsent = iter(messages)
        waiting = set[str]()
        kind = messages[0].metadata.message_type
        with stage(self.label + _TITLES.get(kind, "sites are working"), len(messages)) as advance:
            arrived: list[Message] = []
            while len(replies) < len(messages) and (waited := time.monotonic() - started) < (timeout or math.inf):
                wave = list(islice(unsent, _IN_FLIGHT - len(waiting)))
                if wave:
                    waiting.update(self.push_messages(wave))
                    self.unanswered += len(wave)
                elif not arrived:
                    time.sleep(min(max(_POLL_SECONDS, waited / 50), _LONGEST_POLL_SECONDS))
                    self._between_looks()
                arrived = list(self.pull_messages(waiting))
                for reply in filter(worker_died, arrived if self._on_ray else ()):
                    raise WorkerDied(
                        "a Ray worker died, most often for lack of memory (try a lower training.ray_workers "
                        f"or preprocessing.size): {error_text(reply)[:200]}"
                    )
                waiting -= {reply.metadata.reply_to_message_id for reply in arrived}
                replies += arrived
                self.unanswered -= len(arrived)
                advance(len(arrived))
        self.bytes_up += sum(map(_size, replies))
        return replies

    def tell(self, action: str, contents: Mapping[int, RecordDict], timeout: float) -> Answers:
        """Send each of these sites a query with its content, and wait for them."""
        messages = [Message(RecordDict(dict(c)), self.nodes[site], f"query.{action}") for site, c in contents.items()]
        replies = {reply.metadata.src_node_id: reply for reply in self.send_and_receive(messages, timeout=timeout)}
        answered = {}
        failed = {}
        for site in sorted(contents):
            reply = replies.get(self.nodes[site])
            if reply and not reply.has_error():
                answered[site] = reply.content
            else:
                failed[site] = error_text(reply) if reply else "did not answer in time"
        return Answers(answered, failed)


def _size(message: Message) -> int:
    """Arrays, and the byte strings of a secure sum. Flower's own count fails on the latter's records."""
    if not message.has_content():
        return 0
    values = [value for record in message.content.config_records.values() for value in record.values()]
    strings = [item for value in values for item in (value if isinstance(value, list) else [value])]
    arrays = sum(record.count_bytes() for record in message.content.array_records.values())
    return arrays + sum(len(item) for item in strings if isinstance(item, bytes))


def convene(flowers: Grid, count: int, on_ray: bool = True) -> WatchedGrid:
    grid = WatchedGrid(flowers, on_ray)
    deadline = time.monotonic() + _START_SECONDS
    while len(nodes := list(grid.get_node_ids())) < count:
        require(time.monotonic() < deadline, f"only {len(nodes)} of {count} nodes connected")
        check_cancelled()
        time.sleep(_POLL_SECONDS)
    replies = grid.send_and_receive([Message(RecordDict(), n, "query") for n in nodes], timeout=_START_SECONDS)
    for reply in replies:
        if reply.has_error():
            raise FedRobustError(f"a site could not start: {error_text(reply)}")
    require(len(replies) >= count, f"only {len(replies)} of {count} sites started")
    numbers = [int(str(reply.content[protocol.METRICS][protocol.SITE])) for reply in replies]
    require(
        sorted(numbers) == list(range(count)),
        f"each of {count} nodes needs its own {protocol.SITE} from 0 up, and they have {sorted(numbers)}",
    )
    grid.nodes = {number: reply.metadata.src_node_id for number, reply in zip(numbers, replies, strict=True)}
    return grid
