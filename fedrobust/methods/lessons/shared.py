"""The model that the coordinator publishes: the sites' lessons, and whatever they share of their good parts."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import FedRobustError, require
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.lessons.bank import centred_rows
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.growth import NewImages
from fedrobust.models.memory_bank import MemoryBank

if TYPE_CHECKING:
    from torch import nn

LESSONS = "lessons"  # the name of the round in which they are sent


@dataclass(frozen=True, eq=False)
class SharedLessons(Model):
    """All sites' lessons. It scores as `normal` does, since lessons need a site's own good images to be used.

    Attributes:
        normal: A bank of `centred_rows`; under privacy a Gaussian; or None where only lessons leave the sites.
        lessons: A row for each of the `teachers`, or from a secure sum one row for all of them.
        noise_std: Of each value of `lessons`.
        is_used_by_its_teachers: A site learns from its own part of it too, and not only from the others'.
    """

    normal: MemoryBank | Whitening | None = None
    lessons: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    teachers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    noise_std: float = 0.0

    is_used_by_its_teachers: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(
            self.lessons.ndim == 2
            and self.teachers.ndim == 1
            and len(self.lessons) in (1, len(self.teachers))
            and np.isfinite(self.lessons).all()
            and 0 <= self.noise_std < np.inf,
            "lessons must be finite rows, one for each site that taught or one for all",
        )

    @property
    def is_summed(self) -> bool:
        return len(self.lessons) < len(self.teachers)

    def has_learned_from(self, site: int) -> bool:
        return site in self.teachers

    def without(self, site: int, part: np.ndarray) -> Self:
        """The model that would have been published had that site's lesson lacked this part."""
        if site not in self.teachers:
            return self
        row = 0 if len(self.lessons) == 1 else self.teachers.tolist().index(site)
        lessons = self.lessons.astype(np.float64)
        lessons[row] -= part
        return replace(self, lessons=lessons)

    def dump(self) -> Arrays:
        arrays = self.normal.dump() if self.normal else {}
        return arrays | {"lessons": self.lessons, "teachers": self.teachers, "noise_std": np.array(self.noise_std)}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        normal: MemoryBank | Whitening | None = None
        if "matrix" in arrays:
            normal = Whitening(arrays["matrix"])
        elif "bank" in arrays:
            normal = MemoryBank.load(arrays)
        teachers = arrays["teachers"].astype(np.int64, casting="same_kind")
        return cls(normal, arrays["lessons"], teachers, float(arrays["noise_std"].item()))

    def _scoring_part(self) -> MemoryBank | Whitening:
        if not self.normal:
            raise FedRobustError("this model holds only lessons, and scores no image; use a site's, in sites/<name>")
        return self.normal

    def transform(self, patches: np.ndarray) -> np.ndarray:
        return self._scoring_part().transform(patches)

    def with_good_images(self, images: NewImages) -> Model:
        raise FedRobustError(
            "this lessons model cannot keep an own bank to add good images to; use a site's, in sites/<name>"
        )

    def module(self) -> "nn.Module":
        from torch import nn

        from fedrobust.methods.lessons.modules import Centred

        normal = self._scoring_part()
        return nn.Sequential(Centred(), normal.module()) if isinstance(normal, MemoryBank) else normal.module()

    def scorer(self, search: Search) -> Scorer:
        score = self._scoring_part().scorer(search)
        if not isinstance(self.normal, MemoryBank):
            return score

        def score_centred(patches: np.ndarray) -> np.ndarray:
            grid = patches.shape[:2]
            return score(centred_rows(patches, np.ones(grid, bool))).reshape(grid)

        return score_centred


NO_LESSONS = SharedLessons()
