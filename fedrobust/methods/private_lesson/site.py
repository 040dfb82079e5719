"""A site's model for a release: its best model alone, with the release as one more team of heads."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from fedrobust.data.images import Photo
from fedrobust.methods.head.fitting import Guests
from fedrobust.methods.head.network import FOLDS, Heads, fold_of, image_logits
from fedrobust.methods.head.site import TrainingSite
from fedrobust.methods.lessons.learner import Learned
from fedrobust.methods.lessons.shared import NO_LESSONS, SharedLessons
from fedrobust.methods.private_lesson.reading import Moments, Reader
from fedrobust.methods.private_lesson.shared import SharedRelease


@dataclass(frozen=True)
class ReadingSite:
    """A site with enough good photos to set heads up."""

    training: TrainingSite

    @classmethod
    def of(cls, training: TrainingSite) -> Self:
        return training.measured.images.remember(cls.__name__, lambda: cls(training))

    @cached_property
    def _by_fold(self) -> list[Moments]:
        site = self.training.measured
        store = site.images.store
        folds = ([photo for photo in site.measured_photos if fold_of(photo) == fold] for fold in range(FOLDS))
        return [Moments.of(store.grids(photos), store.shape[2]) for photos in folds]

    @cached_property
    def _reader(self) -> Reader:
        return Reader(Moments.added_up(self._by_fold))

    @cached_property
    def _unaware_readers(self) -> list[Reader]:
        """For each fold, one that lacks its photos. A small site's groups can all fall into one, which lacks none."""
        rests = (Moments.added_up(self._by_fold[:fold] + self._by_fold[fold + 1 :]) for fold in range(FOLDS))
        return [Reader(rest) if rest.photos else self._reader for rest in rests]

    def weight(self, shared: SharedRelease, own_defects: int) -> float:
        return self._reader.weight(shared.total, own_defects)

    def _guests(self, shared: SharedRelease, weight: float) -> Guests:
        site = self.training.measured
        directions = np.array([reader.discriminant(shared.total) for reader in self._unaware_readers], np.float32)
        heads = Heads.linear(directions, site.bank.origin)
        photos = site.measured_photos
        along = [
            (patches - site.bank.origin) @ directions[fold_of(photo)]
            for photo, patches in zip(photos, site.images.store.patches(photos), strict=True)
        ]
        distances = np.concatenate([fold.distances for fold in site.out_of_fold])
        # No head of the team weighs the distances, so any one of them gives the whole logits of all.
        whole = heads.with_distances(np.array(along)[:, None], distances, self.training.scale)[:, 0]
        return Guests(heads, image_logits(whole), weight)

    def learn(self, shared: SharedLessons, teaches: np.ndarray | None = None, unseen: Sequence[Photo] = ()) -> Learned:
        """A release that deserves no weight leaves the site's model as it is alone."""
        alone = self.training.learner(NO_LESSONS)
        if not isinstance(shared, SharedRelease):
            return alone.learn(NO_LESSONS, teaches, unseen)
        images = self.training.measured.images
        weight = self.weight(shared, len(images.defective) if teaches is None else int(teaches.sum()))
        learner = replace(alone, guests=self._guests(shared, weight)) if weight else alone
        learned = learner.learn(NO_LESSONS, teaches, unseen)
        others = shared.teachers[shared.teachers != images.site]
        model = replace(learned.model, adopted=others) if weight else replace(learned.model, declined=others)
        return learned._replace(model=model)
