"""The Gaussian mechanism: its exact privacy curve (Balle and Wang, 2018), and its noise."""

import math
import os
from collections.abc import Callable

import numpy as np
from scipy.special import log_ndtr, ndtr, ndtri

from fedrobust.core.errors import require

_DRAWS_AT_ONCE = 2**18


def check_budget(epsilon: float, delta: float) -> None:
    require(0 < epsilon < math.inf, f"epsilon must be finite and above 0, not {epsilon}")
    require(0 < delta < 1, f"delta must be between 0 and 1, exclusive, not {delta}")


def exact_delta(epsilon: float, multiplier: float) -> float:
    """Delta at `epsilon`, for noise of `multiplier` times the sensitivity."""
    half, shift = 1 / (2 * multiplier), epsilon * multiplier
    return float(ndtr(half - shift) - math.exp(min(0, epsilon + log_ndtr(-half - shift))))


def _smallest(is_enough: Callable[[float], bool]) -> float:
    """Bisection that returns the safe end of its last interval."""
    low, high = 0.0, 1.0
    while not is_enough(high):
        low, high = high, 2 * high
    for _ in range(64):
        middle = (low + high) / 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    return high


def exact_multiplier(epsilon: float, delta: float) -> float:
    return _smallest(lambda multiplier: exact_delta(epsilon, multiplier) <= delta)


def exact_epsilon(multiplier: float, delta: float) -> float:
    return _smallest(lambda epsilon: exact_delta(epsilon, multiplier) <= delta)


def secret_noise(shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal values made directly from operating-system entropy, with no generator state to guess.

    Each is half the sum of four draws, which hides the gaps between floats (Holohan and Braghin, 2021).
    """
    noise = np.empty(math.prod(shape))
    for at in range(0, len(noise), _DRAWS_AT_ONCE):
        chunk = noise[at : at + _DRAWS_AT_ONCE]
        bits = np.frombuffer(os.urandom(32 * len(chunk)), np.uint64).reshape(4, -1) >> 12
        chunk[:] = ndtri((bits + 0.5) / 2**52).sum(0) / 2
    return noise.reshape(shape)


class GaussianMechanism:
    """The least Gaussian noise that makes one release of the given L2 sensitivity (epsilon, delta)-private."""

    def __init__(self, epsilon: float, delta: float, sensitivity: float) -> None:
        check_budget(epsilon, delta)
        require(0 < sensitivity < math.inf, f"sensitivity must be finite and above 0, not {sensitivity}")
        self.epsilon, self.delta, self.sensitivity = epsilon, delta, sensitivity
        self.sigma = sensitivity * exact_multiplier(epsilon, delta)

    def add_noise(self, data: np.ndarray, seed: int | None = None) -> np.ndarray:
        """`seed` is for tests only: whoever knows it can subtract the noise."""
        data = np.asarray(data)
        noise = secret_noise(data.shape) if seed is None else np.random.default_rng(seed).standard_normal(data.shape)
        return (data + self.sigma * noise).astype(data.dtype if data.dtype.kind == "f" else np.float64)
