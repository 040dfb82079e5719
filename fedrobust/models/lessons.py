"""The `lessons` kind: each site learns what is normal, and the federation shares what a defect looks like."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedrobust.bank.search import Search, unit_rows
from fedrobust.core.errors import FedRobustError, require
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.base import LESSONS, ROWS, Arrays, Kind, Model, Scorer, Shape, Step
from fedrobust.models.gaussian import COUNT, Gaussian, Whitening
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.models.sharp_bank import centred_rows

if TYPE_CHECKING:
    from torch import nn

TEACHING_PATCHES = 3


@dataclass(frozen=True, eq=False)
class SharedLessons(Model):
    """What the coordinator publishes. It scores as `normal` does: lessons need a site's own good images to be used.

    Attributes:
        normal: A bank of `centred_rows`; under privacy a Gaussian; or None where only lessons leave the sites.
        lessons: A row for each of the `teachers`, or from a secure sum one row for all of them.
        noise_std: Of each value of `lessons`.
    """

    normal: MemoryBank | Whitening | None = None
    lessons: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    teachers: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    noise_std: float = 0.0

    def __post_init__(self) -> None:
        require(
            self.lessons.ndim == 2
            and self.teachers.ndim == 1
            and len(self.lessons) in (1, len(self.teachers))
            and np.isfinite(self.lessons).all()
            and 0 <= self.noise_std < np.inf,
            "lessons must be finite rows, one for each site that taught or one for all",
        )

    def less(self, site: int, vector: np.ndarray) -> Self:
        """Had that site's lesson lacked this part."""
        if site not in self.teachers:
            return self
        lessons = self.lessons.astype(np.float64)
        lessons[self.teachers.tolist().index(site) if len(lessons) > 1 else 0] -= vector
        return replace(self, lessons=lessons)

    def dump(self) -> Arrays:
        taught = {"lessons": self.lessons, "teachers": self.teachers, "noise_std": np.array(self.noise_std)}
        return (self.normal.dump() if self.normal else {}) | taught

    def _scoring(self) -> MemoryBank | Whitening:
        if not self.normal:
            raise FedRobustError("this model holds only lessons, and scores no image; use a site's, in sites/<name>")
        return self.normal

    def module(self) -> "nn.Module":
        from torch import nn

        from fedrobust.models.lesson_modules import Centred

        normal = self._scoring()
        return nn.Sequential(Centred(), normal.module()) if isinstance(normal, MemoryBank) else normal.module()

    def scorer(self, search: Search) -> Scorer:
        score = self._scoring().scorer(search)
        if not isinstance(self.normal, MemoryBank):
            return score
        return lambda patches: score(centred_rows(patches, np.ones(patches.shape[:2], bool))).reshape(patches.shape[:2])


class Lessons(Kind):
    """Rounds that share what is normal, unless `lessons_only`, and then one in which each site sends its lesson."""

    def __init__(self, shape: Shape, *, seed: int, rounds: int, private: bool, lessons_only: bool) -> None:
        super().__init__(shape)
        self._gaussian = Gaussian(shape, seed=seed, rounds=rounds)
        normal = self._gaussian.steps if private else [] if lessons_only else [Step(ROWS)]
        self.steps = [*normal, Step(LESSONS)]

    def row_width(self, features: int) -> int:
        return 2 * features

    def could_publish(self, model: Model) -> bool:
        if not isinstance(model, SharedLessons):
            return False
        if model.normal is None:
            return True
        if isinstance(model.normal, MemoryBank):
            return self.steps[0].name == ROWS
        return self.steps[0].name == COUNT and self._gaussian.could_publish(model.normal)

    def contribute(self, step: Step, model: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """A private lesson takes nothing but the defective image and the Gaussian that was released with noise.

        Without privacy a site makes its lesson with its own bank, and this gives only its shape.
        """
        normal = model and model.normal
        if step.name == ROWS:
            return centred_rows(patches, watched)
        if step.name != LESSONS:
            return self._gaussian.contribute(step, normal, patches, watched)
        if not isinstance(normal, Whitening):
            return np.zeros(patches.shape[2])
        mapped = normal.transform(patches[watched] - patches[watched].mean(0))
        longest = np.argsort(-np.linalg.norm(mapped, axis=1), kind="stable")[:TEACHING_PATCHES]
        return unit_rows(unit_rows(mapped[longest]).mean(0))

    def fit(self, step: Step, model: Any, total: Any, noise_std: float) -> SharedLessons:
        """`total` is a merged bank, a sum, or in the last step the sites' lessons as a model of their own."""
        model = model or SharedLessons()
        if step.name == LESSONS:
            return replace(total, normal=model.normal, noise_std=noise_std)
        return replace(
            model, normal=total if step.name == ROWS else self._gaussian.fit(step, model.normal, total, noise_std)
        )

    @staticmethod
    def load(arrays: Arrays) -> SharedLessons | BankWithLessons:
        if "directions" in arrays:
            return BankWithLessons.load(arrays)
        normal = Gaussian.load(arrays) if "matrix" in arrays else MemoryBank.load(arrays) if "bank" in arrays else None
        teachers = arrays["teachers"].astype(np.int64, casting="same_kind")
        return SharedLessons(normal, arrays["lessons"], teachers, float(arrays["noise_std"].item()))
