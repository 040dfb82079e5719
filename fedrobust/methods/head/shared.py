"""The model that the coordinator publishes: the trained heads, the sites' lessons, and what each kind looks like."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from fedrobust.core.errors import require
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.models.base import Arrays

HEADS = "heads"


@dataclass(frozen=True, eq=False)
class SharedHead(SharedLessons):
    """The federation's weights. Like lessons, they score nothing without a site's own bank and whitening.

    Attributes:
        heads: `[folds, weights]`, or empty before the first round of training.
        trained_rounds: How many rounds have made them.
        kinds: `[kinds, d + 1]`: for each agreed kind of defect, the sum of its photos' directions, and their count.
        kind_teachers: `[n, 2]`: pairs of a site, and the position of a kind that it has taught.
    """

    heads: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    trained_rounds: int = 0
    kinds: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.float32))
    kind_teachers: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            all(array.ndim == 2 and np.isfinite(array).all() for array in (self.heads, self.kinds))
            and self.kind_teachers.shape[1:] == (2,)
            and self.trained_rounds >= 0,
            "heads and kinds must be finite rows",
        )

    def has_learned_from(self, site: int) -> bool:
        """A site that was left out after some rounds has no lesson here, but is still in the heads."""
        return bool(self.heads.size) or super().has_learned_from(site)

    def dump(self) -> Arrays:
        return super().dump() | {
            HEADS: self.heads,
            "trained_rounds": np.array(self.trained_rounds),
            "kinds": self.kinds,
            "kind_teachers": self.kind_teachers,
        }

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        lessons = SharedLessons.load(arrays)
        return cls(
            normal=lessons.normal,
            lessons=lessons.lessons,
            teachers=lessons.teachers,
            noise_std=lessons.noise_std,
            heads=arrays[HEADS].astype(np.float32, casting="same_kind"),
            trained_rounds=int(arrays["trained_rounds"].item()),
            kinds=arrays["kinds"].astype(np.float32, casting="same_kind"),
            kind_teachers=arrays["kind_teachers"].astype(np.int64, casting="same_kind"),
        )
