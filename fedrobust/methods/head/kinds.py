"""Names the kind of a defect, by the known kind whose patches point most nearly the same way. It decides nothing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.core.errors import require
from fedrobust.methods.head.scale import SCORING_PATCHES
from fedrobust.methods.lessons.bank import WhitenedBank
from fedrobust.models.base import NEW_KIND, Arrays

KINDS = "kinds"  # the name of the round in which sites send them
_LEAST_LIKENESS = 0.6  # chosen on tuning images
# The mean cosine between two defects of one kind is taken to be the usual one, until several show otherwise.
_USUAL_COSINE = 0.35
_LEAST_COSINE = 0.1


def direction_of(patches: np.ndarray, scores: np.ndarray, bank: WhitenedBank) -> np.ndarray:
    """The direction of an image's highest patches `[p, d]`, in the whitened space of its site."""
    highest = np.argsort(-scores.ravel(), kind="stable")[:SCORING_PATCHES]
    return unit_rows(unit_rows((patches[highest] - bank.origin) @ bank.axes).mean(0))


@dataclass(frozen=True)
class Kinds:
    """The kinds of defect that a model knows.

    Attributes:
        directions: `[kinds, d]`, each so long that its product with a usual defect of its kind is 1. A kind whose
            defects are all alike thus takes only what is very like them.
    """

    names: Sequence[str]
    directions: np.ndarray

    @classmethod
    def of(cls, names: Sequence[str], sums: np.ndarray) -> Self:
        """The kinds that have any defect. Each row of `sums` is the sum of their directions, and then their count."""
        known = np.flatnonzero((sums[:, -1] > 0.5) & sums[:, :-1].any(1))
        totals = sums[known, :-1]
        counts = sums[known, -1]
        of_all_pairs = np.square(totals).sum(1) - counts
        cosines = ((of_all_pairs + 2 * _USUAL_COSINE) / (counts * (counts - 1) + 2)).clip(_LEAST_COSINE, 1)
        return cls([names[position] for position in known.tolist()], totals / (counts * cosines)[:, None])

    def name(self, direction: np.ndarray) -> str | None:
        """The likeliest kind, or `NEW_KIND` if it is like none. A model that knows no kind cannot tell."""
        if not self.names:
            return None
        fits = self.directions @ direction >= _LEAST_LIKENESS
        cosines = np.where(fits, unit_rows(self.directions) @ direction, -np.inf)
        return self.names[int(cosines.argmax())] if fits.any() else NEW_KIND

    def dump(self) -> Arrays:
        names = np.frombuffer(json.dumps(list(self.names)).encode(), np.uint8)
        return {"kind_names": names, "kind_directions": self.directions}

    @classmethod
    def load(cls, arrays: Arrays, dim: int) -> Self:
        names = json.loads(arrays["kind_names"].tobytes())
        directions = arrays["kind_directions"]
        are_names = isinstance(names, list) and all(isinstance(name, str) for name in names)
        require(are_names and directions.shape == (len(names), dim), "each of its kinds needs a name and a direction")
        return cls(names, directions)
