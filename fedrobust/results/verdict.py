"""Should a plant federate? Decided from counts of right and wrong decisions on its own test images."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import bdtr

from fedrobust.evaluation.intervals import interval

FEDERATE, DONT, CANNOT_TELL = "federate", "don't", "cannot tell"
_TAIL = 0.025
_NEGLIGIBLE = 0.1
_MOST_IMAGES = 100_000


@dataclass(frozen=True)
class PairedCounts:
    """Of `total` images, only the federated model gets `wins` right, and only going alone gets `losses` right."""

    wins: int
    losses: int
    total: int

    @property
    def outcome(self) -> str:
        """better or worse by the exact sign test; same if a difference of ten points is ruled out; or open."""
        if self.wins + self.losses and bdtr(min(self.wins, self.losses), self.wins + self.losses, 0.5) <= _TAIL:
            return "better" if self.wins > self.losses else "worse"
        (least_won, most_won) = interval(self.wins, self.total)
        (least_lost, most_lost) = interval(self.losses, self.total)
        return "same" if max(most_won - least_lost, most_lost - least_won) < _NEGLIGIBLE else "open"

    def more_needed(self) -> int:
        """Further images that would close an open outcome, if they fell in the same proportions."""
        total = self.total
        while total < _MOST_IMAGES:
            scale = total / max(1, self.total)
            if PairedCounts(round(self.wins * scale), round(self.losses * scale), total).outcome != "open":
                break
            total = max(total + 1, math.floor(total * 1.02))
        return total - self.total


def decide(defects: PairedCounts, good: PairedCounts) -> tuple[str, str]:
    """A clear gain on one count decides only if the other does not point the opposite way."""
    if not defects.total or not good.total:
        return CANNOT_TELL, f"it has no {'good' if defects.total else 'defective'} test image"
    claims = (
        (defects, good, "catches more defects", "misses more defects"),
        (good, defects, "raises fewer false alarms", "raises more false alarms"),
    )
    for one, other, gain, loss in claims:
        if one.outcome == "better" and (other.wins >= other.losses or other.outcome == "same"):
            return FEDERATE, f"the federated model {gain}"
        if one.outcome == "worse" and (other.wins <= other.losses or other.outcome == "same"):
            return DONT, f"the federated model {loss}"
    if defects.outcome == good.outcome == "same":
        return DONT, "the two models are within ten points of each other, on defects and on good parts"
    if {defects.outcome, good.outcome} & {"better", "worse"}:
        return CANNOT_TELL, "one model catches more defects and the other raises fewer false alarms"
    return CANNOT_TELL, "the two models differ by no more than chance would make them"


def judge(defective: np.ndarray, federated: np.ndarray, alone: np.ndarray) -> dict[str, Any]:
    """The verdict with its evidence. For each test image: is it defective, and does each model reject it?"""
    found: dict[str, Any] = {}
    pairs = []
    for name, images in (("caught", defective), ("false_alarms", ~defective)):
        ours, theirs, total = (federated == defective)[images], (alone == defective)[images], int(images.sum())
        pairs.append(paired := PairedCounts(int((ours & ~theirs).sum()), int((theirs & ~ours).sum()), total))
        counts = {"federated": int(federated[images].sum()), "local": int(alone[images].sum())}
        found[name] = {arm: {"count": n, "interval": list(interval(n, total))} for arm, n in counts.items()} | {
            "images": total,
            "only_federated_right": paired.wins,
            "only_local_right": paired.losses,
            "outcome": paired.outcome,
            "more_images_needed": paired.more_needed(),
        }
    verdict, reason = decide(*pairs)
    return {"verdict": verdict, "reason": reason} | found
