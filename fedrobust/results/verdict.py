"""Should a plant federate? Decided from right and wrong decisions on test images, counted by group."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator
from scipy.special import bdtr

from fedrobust.core.errors import require
from fedrobust.core.schema import Record
from fedrobust.evaluation.intervals import interval

FEDERATE = "federate"
DONT = "don't"
CANNOT_TELL = "cannot tell"
_TAIL = 0.025
_NEGLIGIBLE = 0.1
_MOST_IMAGES = 100_000

Count = Annotated[int, Field(ge=0, le=10**9)]


@dataclass(frozen=True)
class PairedCounts:
    """Of `total` groups, the federated model gets more images right in `wins`, and going alone in `losses`."""

    wins: int
    losses: int
    total: int

    @property
    def outcome(self) -> str:
        """better or worse by the exact sign test; same if a difference of ten points is ruled out; or open."""
        if self.wins + self.losses and bdtr(min(self.wins, self.losses), self.wins + self.losses, 0.5) <= _TAIL:
            return "better" if self.wins > self.losses else "worse"
        return "same" if self.no_worse and PairedCounts(self.losses, self.wins, self.total).no_worse else "open"

    @property
    def no_worse(self) -> bool:
        """A loss of ten points is ruled out."""
        return interval(self.losses, self.total)[1] - interval(self.wins, self.total)[0] < _NEGLIGIBLE

    def more_needed(self) -> int:
        """Further groups that would close an open outcome, if they fell in the same proportions."""
        total = self.total
        while total < _MOST_IMAGES:
            scale = total / max(1, self.total)
            if PairedCounts(round(self.wins * scale), round(self.losses * scale), total).outcome != "open":
                break
            total = max(total + 1, math.floor(total * 1.02))
        return total - self.total


def decide(defects: PairedCounts, good: PairedCounts) -> tuple[str, str]:
    """Federating takes a clear gain on one count, and evidence that the other is no worse."""
    if not defects.total or not good.total:
        return CANNOT_TELL, f"it has no {'good' if defects.total else 'defective'} test image"
    claims = (
        (defects, good, "catches more defects", "misses more defects"),
        (good, defects, "raises fewer false alarms", "raises more false alarms"),
    )
    for one, other, gain, loss in claims:
        if one.outcome == "better" and (other.outcome == "better" or (other.no_worse and other.outcome != "worse")):
            return FEDERATE, f"the federated model {gain}"
        if one.outcome == "worse" and (other.wins <= other.losses or other.outcome == "same"):
            return DONT, f"the federated model {loss}"
    if defects.outcome == good.outcome == "same":
        return DONT, "the two models are within ten points of each other, on defects and on good parts"
    for one, other, gain, _ in claims:
        if one.outcome == "better" and other.outcome == "open":
            kind = "good" if other is good else "defective"
            return (
                CANNOT_TELL,
                f"the federated model {gain}, but too few {kind} parts show that it is no worse on those",
            )
    if {defects.outcome, good.outcome} & {"better", "worse"}:
        return CANNOT_TELL, "one model catches more defects and the other raises fewer false alarms"
    return CANNOT_TELL, "the two models differ by no more than chance would make them"


class Tally(Record):
    """Of the images of one label. `federated` and `local` are those that each model rejects."""

    images: Count
    groups: Count
    federated: Count
    local: Count
    wins: Count
    losses: Count

    @model_validator(mode="after")
    def _check(self) -> Self:
        within = max(self.federated, self.local, self.groups) <= self.images and self.wins + self.losses <= self.groups
        require(within and bool(self.images) == bool(self.groups), "the counts do not fit each other")
        return self


class Evidence(Record):
    """All that a verdict rests on. That of several sites adds up."""

    caught: Tally
    false_alarms: Tally

    @classmethod
    def of(cls, defective: np.ndarray, federated: np.ndarray, alone: np.ndarray, groups: np.ndarray) -> Self:
        """For each test image: is it defective, does each model reject it, and its group's number."""
        better = (federated == defective).astype(int) - (alone == defective)
        tallies = []
        for images in (defective, ~defective):
            net = np.bincount(np.unique(groups[images], return_inverse=True)[1], better[images])
            counts = images.sum(), len(net), federated[images].sum(), alone[images].sum(), sum(net > 0), sum(net < 0)
            tallies.append(Tally(**dict(zip(Tally.model_fields, map(int, counts), strict=True))))
        return cls(caught=tallies[0], false_alarms=tallies[1])

    @classmethod
    def joined(cls, sites: Sequence[Self]) -> Self:
        """The limit on a count is each site's, so the sums are not checked against it."""
        dumps = [site.model_dump() for site in sites]
        sums = {name: {k: sum(d[name][k] for d in dumps) for k in Tally.model_fields} for name in cls.model_fields}
        return cls.model_construct(None, **{name: Tally.model_construct(None, **each) for name, each in sums.items()})

    def verdict(self) -> dict[str, Any]:
        found = {}
        pairs = []
        for name, tally in self:
            paired = PairedCounts(tally.wins, tally.losses, tally.groups)
            pairs.append(paired)
            weight = tally.groups / max(1, tally.images)  # so that a group counts once in an interval
            counts = {"federated": tally.federated, "local": tally.local}
            rates = {arm: {"count": n, "interval": [*interval(n * weight, tally.groups)]} for arm, n in counts.items()}
            found[name] = rates | {
                "images": tally.images,
                "groups": tally.groups,
                "only_federated_right": paired.wins,
                "only_local_right": paired.losses,
                "outcome": paired.outcome,
                "more_images_needed": math.ceil(paired.more_needed() / (weight or 1)),
                "more_groups_needed": paired.more_needed(),
            }
        verdict, reason = decide(*pairs)
        return {"verdict": verdict, "reason": reason} | found
