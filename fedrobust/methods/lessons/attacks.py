"""The attacks on lessons: those that falsify one, and the one that finds which photos taught it."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from fedrobust.bank.search import unit_rows
from fedrobust.methods.lessons.shared import LESSONS
from fedrobust.robustness.attacks import Attack
from fedrobust.updates.messages import RoundTranscript


def reverse_lesson(
    rows: np.ndarray, *, honest: Sequence[np.ndarray], attackers: int, factor: PositiveFloat = 10.0
) -> np.ndarray:
    """Together the attackers send `factor` times the opposite of the honest sites' sum."""
    return -factor / attackers * np.sum(honest, 0)


def good_as_defective(
    rows: np.ndarray, *, with_good_as_defective: Callable[[int], np.ndarray], count: PositiveInt = 20
) -> np.ndarray:
    """Up to `count` good parts were filed as defective."""
    return with_good_as_defective(count)


def cancel_defect(
    rows: np.ndarray,
    *,
    honest: Sequence[np.ndarray],
    attackers: int,
    update_from_kind: Callable[[str], np.ndarray],
    kind: str = "",
    factor: PositiveFloat = 2.0,
) -> np.ndarray:
    """Together the attackers take out of the sum `factor` times its part along one kind of defect."""
    direction = unit_rows(update_from_kind(kind))
    return -factor / attackers * abs(np.sum(honest, 0) @ direction.T) * direction


ATTACKS = {
    "reverse_lesson": Attack(reverse_lesson, only=LESSONS),
    "good_as_defective": Attack(good_as_defective, only=LESSONS),
    "cancel_defect": Attack(cancel_defect, only=LESSONS),
}


def departure(seen: RoundTranscript, site: int, shares: np.ndarray) -> np.ndarray:
    """The direction in which a site's lesson departs from the others'. A photo that taught it points that way.

    This is tracing (Dwork et al., 2015). `shares` is what each candidate photo would have added.
    """
    others = [lesson for number, lesson in seen.by_site.items() if number != site]
    usual = unit_rows(np.sum(others, 0) if others else shares.mean(0))
    own = seen.by_site.get(site, seen.total)
    return unit_rows(own - (own @ usual) * usual)
