"""Names the kind of a defect, by the known kind whose patches point most nearly the same way. It decides nothing."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedrobust.bank.search import unit_rows
from fedrobust.core.errors import require
from fedrobust.methods.head.network import SCORING_PATCHES
from fedrobust.methods.lessons.bank import WhitenedBank
from fedrobust.models.base import NEW_KIND, Arrays

KINDS = "kinds"  # the name of the round in which sites send them
_LEAST_COSINE = 0.3  # chosen on tuning images


def direction_of(patches: np.ndarray, scores: np.ndarray, bank: WhitenedBank) -> np.ndarray:
    """The direction of an image's highest patches `[p, d]`, in the whitened space of its site."""
    highest = np.argsort(-scores.ravel(), kind="stable")[:SCORING_PATCHES]
    return unit_rows(unit_rows((patches[highest] - bank.origin) @ bank.axes).mean(0))


@dataclass(frozen=True)
class Kinds:
    """The kinds of defect that a model knows, with the direction `[kinds, d]` of each."""

    names: Sequence[str]
    directions: np.ndarray

    def name(self, direction: np.ndarray) -> str | None:
        """The likeliest kind, or `NEW_KIND` if none is near. A model that knows no kind cannot tell."""
        if not self.names:
            return None
        cosines = self.directions @ direction
        return self.names[cosines.argmax()] if cosines.max() >= _LEAST_COSINE else NEW_KIND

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
