"""The Gaussian mechanism: its exact privacy curve (Balle and Wang, 2018), and the public class."""

import math
from collections.abc import Callable

import numpy as np
import scipy  # loads `special` at its first use, which scoring never makes

from fedrobust.core.errors import require
from fedrobust.privacy.noise import fine_step, with_noise


def check_budget(epsilon: float, delta: float) -> None:
    require(0 < epsilon < math.inf, f"epsilon must be finite and above 0, not {epsilon}")
    require(0 < delta < 1, f"delta must be between 0 and 1, exclusive, not {delta}")


def exact_delta(epsilon: float, multiplier: float) -> float:
    """Delta at `epsilon`, for noise of `multiplier` times the sensitivity."""
    half = 1 / (2 * multiplier)
    shift = epsilon * multiplier
    log_tail = scipy.special.log_ndtr(-half - shift)
    return float(scipy.special.ndtr(half - shift) - math.exp(min(0, epsilon + log_tail)))


def _smallest(is_enough: Callable[[float], bool]) -> float:
    """Bisection that returns the safe end of its last interval."""
    low = 0.0
    high = 1.0
    while not is_enough(high):
        low = high
        high = 2 * high
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def exact_multiplier(epsilon: float, delta: float) -> float:
    return _smallest(lambda multiplier: exact_delta(epsilon, multiplier) <= delta)


def exact_epsilon(multiplier: float, delta: float) -> float:
    return _smallest(lambda epsilon: exact_delta(epsilon, multiplier) <= delta)


class GaussianMechanism:
    """The least Gaussian noise that makes one release of the given L2 sensitivity (epsilon, delta)-private."""

    def __init__(self, epsilon: float, delta: float, sensitivity: float) -> None:
        check_budget(epsilon, delta)
        require(0 < sensitivity < math.inf, f"sensitivity must be finite and above 0, not {sensitivity}")
        self.epsilon = epsilon
        self.delta = delta
        self.sensitivity = sensitivity
        self.sigma = sensitivity * exact_multiplier(epsilon, delta)

    def add_noise(self, data: np.ndarray, seed: int | None = None) -> np.ndarray:
        """`seed` is for tests only: whoever knows it can subtract the noise."""
        data = np.asarray(data)
        step = fine_step(self.sigma)
        std = self.sigma * (1 + step * math.sqrt(data.size) / self.sensitivity)
        noisy = with_noise(data.astype(np.result_type(data, np.float64)), std, step, seed)
        return noisy.astype(data.dtype if data.dtype.kind == "f" else np.float64)
