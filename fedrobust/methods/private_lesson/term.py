"""What one photo adds to a release. It depends on that photo alone.

A defect's mask would help to find its patches. But which mask belongs to which photo can depend on the other files.
Stored releases are added to later ones, so a change here takes a new format version.
"""

import math

import numpy as np

from fedrobust.bank.search import unit_rows

# The constants were chosen on tuning images.
COUNT_SCALE = 0.35  # a term's last value, by which a sum counts its photos
_ODDEST = 6  # patches
_REACH = 3  # patches; a defect that is no larger cannot vouch for itself
_MOST_COMPARED = 1024  # patches


def _oddness(patches: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each patch's squared distance to the most similar one that lies elsewhere in the photo."""
    step = math.ceil(len(patches) / _MOST_COMPARED)
    squares = np.square(patches).sum(1)
    distances = squares[:, None] + squares[::step] - 2 * patches @ patches[::step].T
    reach = min(_REACH, np.ptp(places, axis=0).max() // 4)
    rows_apart, columns_apart = (np.abs(each[:, None] - each[::step]) for each in places.T)
    is_elsewhere = np.maximum(rows_apart, columns_apart) > reach
    return np.asarray(np.where(is_elsewhere, distances, distances.max()).min(1))


def odd_direction(patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
    """`[d]`, at length 1: how the oddest of the `[h, w, d]` patches differ from the photo's mean patch."""
    centred = patches[watched] - patches[watched].mean(0)
    oddest_first = np.argsort(-_oddness(centred, np.argwhere(watched)), kind="stable")
    return unit_rows(unit_rows(centred[oddest_first[:_ODDEST]]).mean(0))


def term(direction: np.ndarray) -> np.ndarray:
    """`[d + 1]`, at length 1: the direction, and a count."""
    return np.append(math.sqrt(1 - COUNT_SCALE**2) * direction, COUNT_SCALE)


def count_in(sums: np.ndarray) -> np.ndarray:
    """The number of photos in each sum of terms, as far as its noise lets anyone know."""
    return sums[..., -1] / COUNT_SCALE


def direction_in(total: np.ndarray) -> np.ndarray:
    """The sum of the photos' directions."""
    return total[:-1] / math.sqrt(1 - COUNT_SCALE**2)
