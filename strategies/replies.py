"""Nothing that a site sends is used before it has passed these checks."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedrobust.errors import FedRobustError, require
from fedrobust.limits import MAX_FEATURE_VALUE
from fedrobust.progress import log
from fedrobust.protocol import ARRAYS, CONFIG

T = TypeVar("T")


def read_array(content: RecordDict, name: str, most_values: int) -> np.ndarray:
    """A finite float array. Its size is checked before it is decoded."""
    record = content.array_records.get(ARRAYS)
    if record is None or name not in record:
        raise FedRobustError(f"sent no array {name!r}")
    require(len(record[name].data) <= 8 * most_values + 1024, f"sent an oversize {name!r}")
    try:
        array = record[name].numpy()
    except Exception as error:  # the bytes are a stranger's, and NumPy's reader raises many kinds
        raise FedRobustError(f"sent a {name!r} that cannot be decoded") from error
    require(isinstance(array, np.ndarray) and array.dtype.kind == "f", f"sent a {name!r} that does not hold floats")
    require(array.size <= most_values, f"sent an oversize {name!r}")
    require(np.isfinite(array).all(), f"sent NaN or infinity in {name!r}")
    require(float(np.abs(array).max(initial=0)) <= MAX_FEATURE_VALUE, f"sent enormous values in {name!r}")
    return array


def error_text(reply: Message) -> str:
    """The last word of a client's traceback, as one printable line."""
    reason = (reply.error.reason or "no reason given").rsplit("Message: ", 1)[-1].removesuffix("'>")
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f]+", " ", reason)[-500:].strip()


def worker_died(reply: Message) -> bool:
    return reply.has_error() and reply.error.code == ErrorCode.UNKNOWN


class Roster:
    """Who is asked, and who has been dropped and why. A dropped site is never asked again."""

    def __init__(self, sites: Mapping[int, int] | None, min_sites: int | None) -> None:
        self.sites = dict(sites or {})
        self.dropped: dict[int, str] = {}
        self.flagged: dict[int, str] = {}
        self._min_sites = min_sites
        self._sample: set[int] | None = None
        self._unheard: set[int] = set()

    @property
    def enrolled(self) -> int:
        """The sites that have been asked, whether or not they are still in."""
        return len(self.sites) - len(self._unheard)

    def sample(self, sites: Collection[int] | None) -> None:
        """Ask only these from now on, or with None all that have been sampled before."""
        if sites is not None:
            self._unheard = (set(self.sites.values()) if self._sample is None else self._unheard) - set(sites)
        self._sample = set(self.active().values() if sites is None else sites)

    def active(self) -> dict[int, int]:
        """Site numbers by node id, in the order of the sites."""
        ordered = sorted(self.sites.items(), key=lambda entry: entry[1])
        out = {*self.dropped, *self.flagged, *self._unheard}
        return {node: site for node, site in ordered if site not in out}

    def _asked(self) -> dict[int, int]:
        return {node: site for node, site in self.active().items() if self._sample is None or site in self._sample}

    def ask(self, grid: Grid, kind: str, arrays: ArrayRecord, config: ConfigRecord) -> list[Message]:
        self.sites = self.sites or {node: node for node in grid.get_node_ids()}
        return [Message(RecordDict({ARRAYS: arrays, CONFIG: config}), node, kind) for node in self._asked()]

    def drop(self, site: int, reason: str) -> None:
        self.dropped[site] = reason
        log.warning("site %d is dropped: it %s", site, reason)

    def accept(self, replies: Iterable[Message], read: Callable[[int, RecordDict], T]) -> dict[int, T]:
        """What `read` makes of each site's reply, in the order of the sites, not of arrival."""
        by_node = {reply.metadata.src_node_id: reply for reply in replies}
        self.sites = self.sites or {node: node for node in by_node}
        accepted = {}
        for node, site in self._asked().items():
            if node not in by_node:
                self.drop(site, "did not answer in time")
            elif by_node[node].has_error():
                self.drop(site, f"failed: {error_text(by_node[node])}")
            else:
                try:
                    accepted[site] = read(site, by_node[node].content)
                except FedRobustError as error:
                    self.drop(site, str(error))
        self.check_enough()
        return accepted

    def check_enough(self) -> None:
        needed = self._min_sites or self.enrolled // 2 + 1
        left = self.enrolled - len(self.dropped)
        reasons = "; ".join(f"site {site} {reason}" for site, reason in list(self.dropped.items())[:3])
        require(
            left >= needed,
            f"only {left} of {self.enrolled} sites gave a usable reply, and {needed} are needed "
            f"(federated.min_clients): {reasons}",
        )
