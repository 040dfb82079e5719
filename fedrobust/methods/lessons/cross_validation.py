"""Makes a site's model again without each tested defect, so that no photo is scored by what its part taught."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from fedrobust.core.progress import check_cancelled
from fedrobust.data.images import Photo
from fedrobust.methods.evidence import LeftOut, Variant, part_marks
from fedrobust.methods.images import SiteImages
from fedrobust.methods.lessons.learner import Learned
from fedrobust.methods.lessons.shared import SharedLessons
from fedrobust.methods.lessons.site import MeasuredSite


class Learns(Protocol):
    """Makes a site's model from what has been measured, as a `Learner` does."""

    def learn(
        self, shared: SharedLessons, teaches: np.ndarray | None = None, unseen: Sequence[Photo] = ()
    ) -> Learned: ...


class _Defect(NamedTuple):
    """A defective photo that teaches: its site, and its position among that site's."""

    site: int
    position: int


@dataclass(frozen=True)
class CrossValidation:
    """One site's test. A simulation knows all `teachers`, so it can also leave out a part that taught elsewhere.

    Attributes:
        part_of_lesson: Gives what some of a site's photos added to the lesson that it sent.
        trained_on: The good photos of all sites, where those shape what is shared and so cannot test it.
    """

    site: MeasuredSite
    teachers: Sequence[SiteImages]
    test: Sequence[Photo]
    part_of_lesson: Callable[[SiteImages, Sequence[Photo]], np.ndarray]
    trained_on: Sequence[Photo] = ()

    def variant(self, learner: Learns, shared: SharedLessons, own_defects: bool = True) -> Variant:
        """The model of that learner and those lessons. Without `own_defects`, the site has seen no defect itself."""
        positions_by_seen = defaultdict[tuple[frozenset[_Defect], frozenset[Photo]], list[int]](list)
        of_the_same_part = zip(self._defects_of_the_same_part(), self._good_of_the_same_part(), strict=True)
        for position, (defects, good) in enumerate(of_the_same_part):
            used = frozenset(defect for defect in defects if self._is_used(defect, shared, own_defects))
            positions_by_seen[used, good].append(position)
        left_out = [
            LeftOut(self._without(defects, good, learner, shared, own_defects).model, positions)
            for (defects, good), positions in positions_by_seen.items()
            if defects or good
        ]
        whole = self.site.variant(self._without(frozenset(), frozenset(), learner, shared, own_defects))
        return replace(whole, left_out=left_out)

    def _is_used(self, defect: _Defect, shared: SharedLessons, own_defects: bool) -> bool:
        return own_defects if defect.site == self.site.images.site else shared.has_learned_from(defect.site)

    def _defects_of_the_same_part(self) -> list[set[_Defect]]:
        """For each test photo, the teaching photos that show its part."""
        by_mark = defaultdict[str, set[_Defect]](set)
        for teacher in self.teachers:
            for position, photo in enumerate(teacher.defective):
                for mark in part_marks(photo):
                    by_mark[mark].add(_Defect(teacher.site, position))
        return [{defect for mark in part_marks(photo) for defect in by_mark[mark]} for photo in self.test]

    def _good_of_the_same_part(self) -> list[frozenset[Photo]]:
        by_mark = defaultdict[str, set[Photo]](set)
        for photo in self.trained_on:
            for mark in part_marks(photo):
                by_mark[mark].add(photo)
        return [frozenset(good for mark in part_marks(photo) for good in by_mark[mark]) for photo in self.test]

    def _without(
        self,
        defects: frozenset[_Defect],
        good: frozenset[Photo],
        learner: Learns,
        shared: SharedLessons,
        own_defects: bool,
    ) -> Learned:
        check_cancelled()
        teaches = np.full(len(self.site.images.defective), own_defects)
        unseen = list(good)
        for teacher in self.teachers:
            positions = sorted(defect.position for defect in defects if defect.site == teacher.site)
            photos = [teacher.defective[position] for position in positions]
            unseen += photos
            is_own = teacher.site == self.site.images.site
            if is_own:
                teaches[positions] = False
            if photos and (not is_own or shared.is_used_by_its_teachers):
                # All at once, since privacy clips a group's photos together.
                shared = shared.without(teacher.site, self.part_of_lesson(teacher, photos))
        return learner.learn(shared, teaches, unseen)
