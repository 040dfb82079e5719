"""Choosing the rows that let a finished bank cover further good images."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_BANK_ROWS
from fedrobust.core.progress import stage
from fedrobust.data.specks import Steps

_LEAST_SHARE = 0.1  # of an image's patches
_LEAST_ADDED = 256  # or a single new image would not be covered well enough to pass

RowMap = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class NewImages:
    """Good images that a finished model is to learn.

    Attributes:
        patches: Gives the watched patches `[rows, d]` of the image at a position.
        features: Gives all its patches `[h, w, d]`, with the contrasts of specks at some steps.
        count: How many images there are.
        known: How many images the model's own bank covers already.
    """

    patches: Callable[[int], np.ndarray]
    features: Callable[[int, Steps], np.ndarray]
    count: int
    known: int

    def cover(self, bank: np.ndarray, to_rows: RowMap, to_search_space: RowMap = lambda rows: rows) -> np.ndarray:
        """The bank with rows of these images added, farthest first, until it covers them as finely as the rest."""

        def rows_of(position: int) -> np.ndarray:
            return to_rows(self.patches(position))

        rows_per_image = max(_LEAST_SHARE * len(rows_of(0)), len(bank) / max(1, self.known))
        count = max(_LEAST_ADDED, math.ceil(rows_per_image * self.count))
        require(len(bank) + count <= MAX_BANK_ROWS, f"the model's own bank would pass {MAX_BANK_ROWS:,} rows")
        searched = (to_search_space(rows_of(position)) for position in range(self.count))
        with stage("adding images", count) as advance:
            added = build_bank(searched, rows_of, count, 0, start=to_search_space(bank), advance=advance)
        return np.concatenate([bank, added])
