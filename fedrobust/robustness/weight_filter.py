"""What `robust` does with changes to weights `[sites, weights]`: it leaves out opposed ones, and shortens long ones.

A median in each coordinate would also erase what only one or two sites have to teach. This keeps it.
"""

import numpy as np

from fedrobust.bank.search import clip_rows, unit_rows

_OPPOSED = -0.02  # the changes of honest sites with unlike products have cosines near 0


def are_opposed(changes: np.ndarray, f: int) -> np.ndarray:
    """True for the changes that point against most others. Of more than f, only the most opposed."""
    count = len(changes)
    if count < 3:
        return np.zeros(count, bool)
    directions = unit_rows(changes)
    cosines = (directions @ directions.T)[~np.eye(count, dtype=bool)].reshape(count, -1)
    agreement = np.median(cosines, 1)
    ranks = np.argsort(np.argsort(agreement, kind="stable"))
    return (agreement < _OPPOSED) & (ranks < min(f, (count - 1) // 2))


def clipped_mean(changes: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """The mean of the `counted` changes, each cut to the median length of all."""
    return clip_rows(changes, float(np.median(np.linalg.norm(changes, axis=1))))[counted].mean(0)
