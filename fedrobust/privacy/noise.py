"""Gaussian noise on a grid, drawn with whole numbers alone, so that no gap between floats can tell of the signal.

The sampler is that of Canonne, Kamath and Steinke (2020), Algorithms 1 to 3, run on many values at once. OpenDP has
the same one, but takes 40 times as long for each value.

Why the continuous mechanism's guarantee holds: rounding a sum to a grid of step D raises its sensitivity to at most
1 + D sqrt(values), and the deviation is raised by that factor, to s steps. The noise has the scale s + 1. Draw a
continuous Gaussian of deviation s or more, and then a discrete one round it with the remaining variance r^2 >= 15. By
Poisson summation, each value's probability is that of our release within a factor of about 1 +- 4 exp(-2 pi^2 r^2),
which is under 1e-100 from 1. So our release is post-processing of the continuous one. The same argument adds up the
sites' noises in a secure sum.
"""

import math
import os
from collections.abc import Callable

import numpy as np

_STEPS_IN_A_DEVIATION = 2**24  # up to twice that, so that the squares below fit in 64 bits out to 90 deviations
_DRAWS_AT_ONCE = 2**17

Entropy = Callable[[int], bytes]


def secret_bytes(count: int) -> bytes:
    """Straight from the operating system, with no generator whose state could be guessed."""
    return os.urandom(count)


class _Sampler:
    def __init__(self, entropy: Entropy) -> None:
        self._entropy = entropy

    def below(self, limit: int, count: int) -> np.ndarray:
        """Uniform whole numbers. The draws that would favour small ones are made again."""
        drawn = (np.frombuffer(self._entropy(8 * count), np.uint64) >> 1).astype(np.int64)
        again = drawn > 2**63 // limit * limit - 1
        if again.any():
            drawn[again] = self.below(limit, int(again.sum()))
        return drawn % limit

    def coins(self, numerators: np.ndarray, denominator: int) -> np.ndarray:
        """Each is true with probability exp(-numerator / denominator), for a ratio from 0 to 1."""
        heads = np.ones(len(numerators), bool)
        going = np.arange(len(numerators))
        turn = 1
        while len(going):
            going = going[self.below(denominator * turn, len(going)) < numerators[going]]
            heads[going] = turn % 2 == 0
            turn = turn + 1
        return heads

    def geometric(self, count: int) -> np.ndarray:
        """Each is at least k with probability exp(-k)."""
        runs = np.zeros(count, np.int64)
        going = np.arange(count)
        while len(going):
            going = going[self.coins(np.ones(len(going), np.int64), 1)]
            runs[going] += 1
        return runs

    def gaussian(self, scale: int, tries: int) -> np.ndarray:
        """Those of that many proposals, from a discrete Laplace distribution, that are accepted: nearly half."""
        sizes = self.below(scale, tries)
        sizes = sizes[self.coins(sizes, scale)]
        sizes += scale * self.geometric(len(sizes))
        whole, rest = np.divmod(np.square(sizes - scale), 2 * scale**2)
        negative = self.below(2, len(sizes)) == 1
        kept = self.coins(rest, 2 * scale**2) & ~(negative & (sizes == 0))
        kept[whole > 0] &= self.geometric(int((whole > 0).sum())) >= whole[whole > 0]
        return np.where(negative, -sizes, sizes)[kept]


def discrete_gaussian(scale: int, count: int, entropy: Entropy) -> np.ndarray:
    """Whole numbers x, with probability in proportion to exp(-x^2 / (2 scale^2))."""
    sampler = _Sampler(entropy)
    noise = np.empty(count, np.int64)
    done = 0
    while done < count:
        drawn = sampler.gaussian(scale, min(_DRAWS_AT_ONCE, 64 + (count - done) * 9 // 4))[: count - done]
        noise[done : done + len(drawn)] = drawn
        done += len(drawn)
    return noise


def fine_step(std: float) -> float:
    """A power of two, so that scaling by it is exact."""
    return 2.0 ** math.floor(math.log2(std)) / _STEPS_IN_A_DEVIATION


def with_noise(exact: np.ndarray, std: float, step: float, seed: int | None = None) -> np.ndarray:
    """Rounding to `step` can move two inputs apart by a step in each value, and `std` must allow for that.

    The scale is one step more than `std`, which makes the result a function of a continuous Gaussian release.
    """
    entropy = secret_bytes if seed is None else np.random.default_rng(seed).bytes
    noise = discrete_gaussian(math.ceil(std / step) + 1, exact.size, entropy).reshape(exact.shape)
    return (np.rint(exact / step) + noise) * step
