"""The exact area under the per-image overlap curve, AUPIMO (Bertoldo et al., 2024).

The shared FPR is the mean over good images of the share of their pixels that is flagged. A defective pixel counts from
the FPR at which it is flagged, on a logarithmic axis between `FPR_BOUNDS`. Ties are broken at random, in expectation.
"""

import tempfile

import numpy as np

FPR_BOUNDS = _LOW, _HIGH = 1e-5, 1e-4
MOST_GOOD_IMAGES = 10_000  # where their number is not known beforehand
_BYTES_IN_MEMORY = 2**25
_RANGE = np.log(_HIGH / _LOW)


def _credit(fpr: np.ndarray) -> np.ndarray:
    return np.log(_HIGH / fpr.clip(_LOW, _HIGH)) / _RANGE


def _integral(fpr: np.ndarray) -> np.ndarray:
    """Of `_credit`, from 0."""
    within = fpr.clip(_LOW, _HIGH)
    return fpr.clip(max=_LOW) + within * _credit(within) - _LOW + (within - _LOW) / _RANGE


class Pimo:
    """Takes maps one at a time, and keeps only those good pixels that can lie within the bounds."""

    def __init__(self, most_good_images: int = MOST_GOOD_IMAGES) -> None:
        self._most = most_good_images
        self._good = 0
        self._areas = list[int]()
        self._scores = np.empty(0)  # highest first
        self._cut = -np.inf
        self._shares: np.ndarray = np.empty(0)  # of one image
        self._defects = tempfile.SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115 (`finish` closes it)

    def add_good(self, scores: np.ndarray) -> None:
        room = _HIGH * self._most
        values = scores[scores >= self._cut]
        self._good += 1
        count = int(room * scores.size) + 1
        if len(values) > count:
            values = values[values >= np.partition(values, -count)[-count]]
        if not len(values):
            return
        distinct, at = np.unique(np.concatenate([self._scores, values]), return_inverse=True)
        shares = np.bincount(at, np.concatenate([self._shares, np.full(len(values), 1 / scores.size)]))[::-1]
        kept = int(np.searchsorted(shares.cumsum(), room, "right")) + 1
        self._scores = distinct[::-1][:kept]
        self._shares = shares[:kept]
        self._cut = self._scores[-1] if kept <= len(shares) else self._cut

    def add_defect(self, scores: np.ndarray) -> None:
        """Those of one image's defective pixels."""
        self._areas.append(len(scores))
        self._defects.write(scores.astype(np.float64).data)

    def finish(self) -> float | None:
        """The mean over the defective images."""
        with self._defects as file:
            if not self._areas or not 0 < self._good <= self._most:
                return None
            fprs = np.concatenate([[0], self._shares.cumsum() / self._good])
            found = []
            file.seek(0)
            for area in self._areas:
                scores = np.frombuffer(file.read(8 * area))
                scores = -scores[scores >= self._cut]
                above, level = (fprs[np.searchsorted(-self._scores, scores, side)] for side in ("left", "right"))
                credit = _credit(above)
                tied = level > above
                credit[tied] = (_integral(level[tied]) - _integral(above[tied])) / (level - above)[tied]
                found.append(credit.sum() / area)
        return float(np.clip(np.mean(found), 0, 1))
