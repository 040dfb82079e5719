"""Greedy k-centre (farthest-first) selection, with the picks of the plain algorithm.

The plain algorithm makes a pass over all rows for each pick. Two things avoid that:

* Blocks. Picks are made among the rows now farthest from the bank for as long as they beat every
  row outside that block, so the other rows meet many new picks in one matrix product.
* Laziness. A row's distance to the bank only falls, so an old distance is an upper bound, and a row
  is brought up to date only when that bound is among the largest. Most rows never are again.

Distances are float64 and ties go to the lowest index.
"""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from fedrobust.bank.rows import Rows
from fedrobust.core.errors import require

PROJECTION_DIM = 128
_BLOCK = 1024
_CHUNK = 2048


def _largest(values: np.ndarray, count: int) -> tuple[np.ndarray, tuple[float, int]]:
    """Sorted indices of the `count` largest values, and the (value, -index) of the best one left out."""
    if count >= len(values):
        return np.arange(len(values)), (-np.inf, 0)
    cut = np.partition(values, -count - 1)[-count - 1]
    above = np.flatnonzero(values > cut)
    tied = np.flatnonzero(values == cut)
    room = count - len(above)
    return np.sort(np.concatenate([above, tied[:room]])), (float(cut), -int(tied[room]))


class _Selection:
    def __init__(self, rows: Rows, k: int, start: np.ndarray) -> None:
        self.rows = rows
        self.origin = np.asarray(rows[np.array([0])], np.float64)  # subtracted, against cancellation
        # A centre c is kept as (-2c, |c|^2) and a row x is read as (x, 1): one product gives
        # their squared distance less |x|^2.
        self.centres = np.empty((len(start) + k, self.origin.shape[1] + 1))
        self.size = 0
        self.add(start - self.origin)
        self.bound = np.full(len(rows), np.inf)  # squared distance to the first `met` centres
        self.met = np.zeros(len(rows), np.int32)

    def add(self, centres: np.ndarray) -> None:
        new = self.centres[self.size : self.size + len(centres)]
        new[:, :-1] = -2 * centres
        new[:, -1] = np.einsum("ij,ij->i", centres, centres)
        self.size += len(centres)

    def refresh(self, indices: np.ndarray) -> None:
        met = self.met[indices]
        buffer = np.ones((_CHUNK, self.centres.shape[1]))
        for first in np.unique(met[met < self.size]):
            stale = indices[met == first]
            for at in range(0, len(stale), _CHUNK):
                chunk = stale[at : at + _CHUNK]
                x = buffer[: len(chunk)]
                np.subtract(self.rows[chunk], self.origin, out=x[:, :-1])
                nearest = np.full(len(chunk), np.inf)
                for c in range(first, self.size, 512):
                    np.minimum(nearest, (self.centres[c : min(c + 512, self.size)] @ x.T).min(0), out=nearest)
                nearest += np.einsum("ij,ij->i", x[:, :-1], x[:, :-1])
                self.bound[chunk] = np.minimum(self.bound[chunk], nearest.clip(0))
        self.met[indices] = self.size

    def pick_block(self, wanted: int, floor: float) -> list[int]:
        """The next picks that are certain, which may be none while stale bounds are in the way."""
        front, outside = _largest(self.bound, max(4 * _BLOCK, len(self.bound) // 32))
        self.refresh(front)
        inner, (value, at) = _largest(self.bound[front], _BLOCK)
        outside = max(outside, (value, -int(front[-at])))
        block = front[inner]
        block = block[self.bound[block] >= outside[0]]
        if not len(block):
            return []
        x = self.rows[block] - self.origin
        norms = np.einsum("ij,ij->i", x, x)
        distance = self.bound[block]
        picks: list[int] = []
        while len(picks) < wanted:
            best = int(distance.argmax())
            if distance[best] <= floor or (distance[best], -block[best]) < outside:
                break
            picks.append(best)
            np.minimum(distance, np.maximum(norms + norms[best] - 2 * (x @ x[best]), 0), out=distance)
            distance[best] = -np.inf
        self.add(x[picks])
        self.bound[block] = distance
        self.met[block] = self.size
        return block[picks].tolist()


def farthest_first(
    rows: Rows,
    k: int,
    start: np.ndarray | None = None,
    radius: float | None = None,
    advance: Callable[[int], None] = lambda steps: None,
    device: str = "cpu",
) -> np.ndarray:
    """Indices of up to `k` rows, each the farthest from `start` and the picks before it.

    Without `start` the first pick is row 0. With `radius`, selection ends once no row is farther.
    """
    if device != "cpu":
        from fedrobust.bank.device_coreset import farthest_first_on

        return farthest_first_on(device, rows, k, start, radius, advance)
    k = min(k, len(rows))
    picks: list[int] = []
    if k and (start is None or not len(start)):
        state = _Selection(rows, k, rows[np.array([0])])
        state.bound[0] = -np.inf
        picks.append(0)
        advance(1)
    elif k and start is not None:
        state = _Selection(rows, k, start)
    floor = -1.0 if radius is None else radius**2
    while len(picks) < k and state.bound.max() > floor:
        new = state.pick_block(k - len(picks), floor)
        picks += new
        advance(len(new))
    return np.array(picks, dtype=np.int64)


def select_coreset(rows: np.ndarray, k: int) -> np.ndarray:
    """Indices of `k` of the `[n, d]` rows (all `n` if there are fewer), farthest-first from row 0."""
    rows = np.asarray(rows)
    require(rows.ndim == 2, f"rows must have shape [n, d], not {rows.shape}")
    require(isinstance(k, int | np.integer) and k >= 0, f"k must be a whole number, 0 or more, not {k!r}")
    require(np.isfinite(rows).all(), "rows hold NaN or infinity")
    return farthest_first(rows, k)


@lru_cache(maxsize=8)
def projection(dim: int, seed: int, to: int = PROJECTION_DIM) -> np.ndarray:
    """A public random `[dim, min(dim, to)]` matrix with orthonormal columns."""
    gaussian = np.random.default_rng([seed, dim]).standard_normal((dim, min(dim, to)))
    matrix = np.linalg.qr(gaussian)[0].astype(np.float32)
    matrix.flags.writeable = False  # it is shared
    return matrix
