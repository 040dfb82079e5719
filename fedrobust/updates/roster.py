"""Who is in the federation, and who has been left out and why."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import log
from fedrobust.updates.messages import Update

T = TypeVar("T")


@dataclass
class Roster:
    """The sites of one run, by number.

    Attributes:
        enrolled: Those that have had a turn, whether or not they are still in.
        dropped: Why each site that failed, or sent what no honest site could, is out.
        flagged: Why each site that z-scores found is out.
        counts: The number of good images that each site claims.
    """

    min_sites: int | None = None
    admitted: set[int] = field(default_factory=set)
    enrolled: set[int] = field(default_factory=set)
    dropped: dict[int, str] = field(default_factory=dict)
    flagged: dict[int, str] = field(default_factory=dict)
    counts: dict[int, int] = field(default_factory=dict)
    names: Sequence[str] = ()

    def name(self, site: int) -> str:
        return self.names[site] if self.names else str(site)

    @property
    def left_out(self) -> dict[int, str]:
        return self.flagged | self.dropped

    @property
    def active(self) -> list[int]:
        return sorted(self.enrolled - self.left_out.keys())

    def turn(self, sites: Iterable[int] | None = None) -> list[int]:
        """Enrol these sites, or all, and give those of them that are to be asked."""
        sites = self.admitted if sites is None else self.admitted.intersection(sites)
        self.enrolled |= sites
        return sorted(sites - self.left_out.keys())

    def drop(self, site: int, reason: str) -> None:
        self.dropped[site] = reason
        log.warning("site %s is dropped: it %s", self.name(site), reason)

    def accept(
        self, asked: list[int], replies: Mapping[int, Update | str], check: Callable[[int, Update], T]
    ) -> dict[int, T]:
        """What `check` makes of each site's update, in the order of the sites, not of arrival."""
        accepted = {}
        for site in asked:
            reply = replies.get(site, "did not answer in time")
            try:
                if isinstance(reply, str):
                    raise FedRobustError(reply)
                accepted[site] = check(site, reply)
            except FedRobustError as error:
                self.drop(site, str(error))
        self.check_enough()
        return accepted

    def check_enough(self) -> None:
        enrolled = len(self.enrolled)
        needed = self.min_sites or enrolled // 2 + 1
        left = enrolled - len(self.dropped)
        reasons = "; ".join(f"site {self.name(site)} {reason}" for site, reason in list(self.dropped.items())[:3])
        require(
            left >= needed,
            f"only {left} of {enrolled} sites gave a usable reply, and {needed} are needed "
            f"(federated.min_clients): {reasons}",
        )
