"""How much noise a budget needs, and how much of a budget is spent."""

import math
import warnings
from functools import lru_cache
from typing import Any

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.host import loggers_kept
from fedrobust.privacy.gaussian import exact_multiplier

_ROUNDING = 1 + 1e-9


@lru_cache
def noise_multiplier(epsilon: float, delta: float) -> float:
    """Noise over sensitivity for one release that spends a whole budget.

    Both the exact formula and Opacus's PRV accountant must accept it. The search starts at the exact
    answer, with an error bound relative to epsilon: Opacus's default, an absolute 0.01, costs 14% at 0.1.
    """
    with loggers_kept("root"):  # Opacus configures it
        from opacus.accountants import PRVAccountant

    exact = exact_multiplier(epsilon, delta)
    for margin in (1.002, 1.005, 1.01, 1.03):
        accountant = PRVAccountant()
        accountant.step(noise_multiplier=margin * exact, sample_rate=1.0)
        with warnings.catch_warnings(action="ignore"):  # log(0) at sample rate 1
            if accountant.get_epsilon(delta, eps_error=epsilon / 1000) <= epsilon:
                return margin * exact
    raise FedRobustError(f"differential_privacy: Opacus cannot confirm epsilon {epsilon:g} at delta {delta:g}")


class PrivacyAccountant:
    """Adds up releases against a total budget. None means no limit."""

    def __init__(self, epsilon: float | None = None, delta: float | None = None) -> None:
        require(epsilon is None or 0 < epsilon < math.inf, f"epsilon must be finite and above 0, not {epsilon}")
        require(delta is None or 0 < delta < 1, f"delta must be between 0 and 1, exclusive, not {delta}")
        self.epsilon = epsilon
        self.delta = delta
        self._spent: list[tuple[float, float]] = []

    def step(self, epsilon: float | None = None, delta: float | None = None) -> None:
        """Record one release. An omitted value is the constructor's."""
        epsilon = self.epsilon if epsilon is None else epsilon
        delta = self.delta if delta is None else delta
        if epsilon is None or delta is None:
            raise FedRobustError("step needs an epsilon and a delta, from its arguments or from the constructor")
        require(0 <= epsilon < math.inf and 0 <= delta < 1, f"cannot spend epsilon {epsilon} and delta {delta}")
        self._spent.append((float(epsilon), float(delta)))

    def get_total_privacy(self) -> tuple[float, float]:
        return math.fsum(epsilon for epsilon, _ in self._spent), math.fsum(delta for _, delta in self._spent)

    @property
    def remaining_epsilon(self) -> float | None:
        return None if self.epsilon is None else max(0.0, self.epsilon - self.get_total_privacy()[0])

    def check_budget(self) -> bool:
        """False once more than the budget is spent, in epsilon or in delta."""
        pairs = zip(self.get_total_privacy(), (self.epsilon, self.delta), strict=True)
        return all(limit is None or spent <= limit * _ROUNDING for spent, limit in pairs)

    def get_report(self) -> dict[str, Any]:
        epsilon, delta = self.get_total_privacy()
        return {
            "total_epsilon": epsilon,
            "total_delta": delta,
            "num_expenditures": len(self._spent),
            "target_epsilon": self.epsilon,
            "remaining_budget": self.remaining_epsilon,
            "budget_exceeded": not self.check_budget(),
            "expenditures_by_round": {str(n): {"epsilon": e, "delta": d} for n, (e, d) in enumerate(self._spent, 1)},
        }
