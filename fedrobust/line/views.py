"""Parts that several cameras see. Such a part passes only if all of its views arrive and pass."""

import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from fedrobust.line.record import DEFECTIVE, ERROR, GOOD, Verdict

WAITING: Literal["waiting"] = "waiting"
_FROM_BEST_TO_WORST = (GOOD, ERROR, DEFECTIVE)


@dataclass
class Part:
    """One physical part, and the worst decision so far on each of its views."""

    product: str
    serial: str
    views: Sequence[str]
    started: float = field(default_factory=time.monotonic)
    decisions: dict[str, Verdict] = field(default_factory=dict)

    @property
    def missing(self) -> list[str]:
        return [view for view in self.views if view not in self.decisions]

    @property
    def verdict(self) -> Verdict:
        """What it is if no further view comes."""
        return max([*self.decisions.values(), ERROR if self.missing else GOOD], key=_FROM_BEST_TO_WORST.index)

    @property
    def verdict_so_far(self) -> Verdict | Literal["waiting"]:
        may_still_pass = self.missing and set(self.decisions.values()) == {GOOD}
        return WAITING if may_still_pass else self.verdict

    def views_with(self, verdict: Verdict) -> list[str]:
        return [view for view, decision in self.decisions.items() if decision == verdict]

    @property
    def error(self) -> str | None:
        causes = {"did not arrive": self.missing, "could not be judged": self.views_with(ERROR)}
        said = [f"{', '.join(views)} {cause}" for cause, views in causes.items() if views]
        return f"{self.serial}: of its views, {' and '.join(said)}" if self.verdict == ERROR else None


class OpenParts:
    """The parts of which some views have arrived. Threads may share it.

    Args:
        views: For each product that has several views, their names.
        seconds: How long a part waits for its other views after the first.
    """

    def __init__(self, views: Mapping[str, Sequence[str]], seconds: float) -> None:
        self._views = views
        self._seconds = seconds
        self._parts = dict[tuple[str, str], Part]()
        self._lock = threading.Lock()

    def product_of(self, view: str) -> str | None:
        return next((product for product, views in self._views.items() if view in views), None)

    def add(self, product: str, serial: str, view: str, decision: Verdict) -> Part:
        """The part with this view. Once none is missing it is forgotten, so it can be inspected afresh."""
        with self._lock:
            part = self._parts.setdefault((product, serial), Part(product, serial, self._views[product]))
            part.decisions[view] = max(decision, part.decisions.get(view, GOOD), key=_FROM_BEST_TO_WORST.index)
            if not part.missing:
                del self._parts[product, serial]
            return part

    def give_up(self, all_of_them: bool = False) -> list[Part]:
        """Forget the parts that have waited too long, and return them."""
        with self._lock:
            oldest = time.monotonic() - self._seconds
            late = [key for key, part in self._parts.items() if all_of_them or part.started < oldest]
            return [self._parts.pop(key) for key in late]
