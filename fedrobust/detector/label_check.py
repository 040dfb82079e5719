"""Checks a site's labels before any kind of model learns from them. docs/labels.md has the method."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.bank.coreset import projection
from fedrobust.core.hashing import digest
from fedrobust.data.confirmed import HOW_TO_CONFIRM
from fedrobust.data.images import Photo
from fedrobust.features.store import FeatureStore
from fedrobust.models.suspects import LEAST_PHOTOS, are_few, find_foreign, find_suspects, suspicion_limit
from fedrobust.models.whitening import zca

_FOLDS = 8
_LEAST_GROUPS = 3
_TOP_SHARE = 0.01  # of the patches, whose mean distance is the photo's
_LEAST_DISTANCE = 1e-3  # as a logarithm is taken
_ROWS_OF_A_FOLD = 400
_MOST_FEATURES = 384
_WHITENED_ON = 40  # photos
_MOST_MEANS = 2000
_NEAREST_MEANS = 3
_WHOLE_IMAGE_DEVIATION = 0.26  # lots differ as a whole, so a suspect lies 2.5 times as far out as is usual
_ORDINARY = 0.8  # the quantile of good photos below which a defective one looks good
_MOST_NAMED = 20


def _named(photos: Sequence[Photo]) -> str:
    names = sorted(str(photo.path) for photo in photos)
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _photos(count: int) -> str:
    return "1 photo" if count == 1 else f"{count} photos"


@dataclass(frozen=True)
class Findings:
    """The photos whose label is in doubt.

    Attributes:
        suspects: Filed as good, and left out of the model and its threshold.
        suspects_in_test: The same among the test images. They stay there, or the test would flatter the model.
        look_good: Filed as defective. They are still used, as a faint defect looks good too.
        second_kind: Filed as good and unlike the rest, but too many to be left out.
    """

    suspects: tuple[Photo, ...] = ()
    suspects_in_test: tuple[Photo, ...] = ()
    look_good: tuple[Photo, ...] = ()
    second_kind: tuple[Photo, ...] = ()

    def notes(self) -> Iterator[str]:
        if self.suspects:
            yield (
                f"left out {_photos(len(self.suspects))} filed as good but unlike the other good ones: "
                f"{_named(self.suspects)}. {HOW_TO_CONFIRM}"
            )
        if self.suspects_in_test:
            yield (
                f"tested {_photos(len(self.suspects_in_test))} as good, though unlike the other good ones: "
                f"{_named(self.suspects_in_test)}"
            )
        if self.look_good:
            yield (
                f"found nothing unusual in {_photos(len(self.look_good))} filed as defective, so either the label is "
                f"wrong or the defect is faint: {_named(self.look_good)}"
            )
        if self.second_kind:
            yield (
                f"took {_photos(len(self.second_kind))} as a second kind of good part, so frames like them will pass: "
                f"{_named(self.second_kind)}. If they are not good parts, move them out"
            )


NO_FINDINGS = Findings()


@dataclass(frozen=True)
class LabelCheck:
    """Scores photos against a site's `good` ones, each by banks that hold nothing of its own group."""

    store: FeatureStore
    good: Sequence[Photo]

    def findings(self, tested_as_good: Sequence[Photo] = (), defective: Sequence[Photo] = ()) -> Findings:
        """Only the `good` photos decide which of them are suspects."""
        if len(self._ordered) < LEAST_PHOTOS or len(set(map(self._group, self._ordered))) < _LEAST_GROUPS:
            return NO_FINDINGS
        patches, whole = self.scores(self._ordered).T
        groups = np.array([self._group(photo) for photo in self._ordered])
        stand_out = find_suspects(patches, groups) | find_suspects(whole, least_deviation=_WHOLE_IMAGE_DEVIATION)
        is_foreign = self._foreign()
        is_second_kind = np.zeros_like(is_foreign) if are_few(is_foreign, groups) else is_foreign & ~stand_out
        stand_out |= is_foreign & ~is_second_kind
        suspects = [
            photo for photo, found in zip(self._ordered, stand_out, strict=True) if found and not photo.confirmed
        ]

        patches = patches[~stand_out]
        whole = whole[~stand_out]
        limits = suspicion_limit(patches), suspicion_limit(whole, _WHOLE_IMAGE_DEVIATION)
        is_suspect = (self.scores(tested_as_good) > limits).any(1)
        looks_good = (self.scores(defective) < (np.quantile(patches, _ORDINARY), limits[1])).all(1)
        return Findings(
            suspects=tuple(suspects),
            suspects_in_test=tuple(tested_as_good[at] for at in np.flatnonzero(is_suspect).tolist()),
            look_good=tuple(defective[at] for at in np.flatnonzero(looks_good).tolist()),
            second_kind=tuple(self._ordered[at] for at in np.flatnonzero(is_second_kind).tolist()),
        )

    def scores(self, photos: Sequence[Photo]) -> np.ndarray:
        """`[n, 2]` logarithms of distances: of each photo's farthest patches, and of its mean patch."""
        if not photos:
            return np.empty((0, 2))
        key = self.store.key("label scores", self._key, [(photo.key, self._group(photo)) for photo in photos])
        return self.store.cache.fetch(key, lambda: self._scores(photos))

    def _foreign(self) -> np.ndarray:
        parts = np.array([photo.repeat_of or photo.sha256 for photo in self._ordered])
        return find_foreign(self._means, parts, np.array([photo.confirmed for photo in self._ordered]))

    @cached_property
    def _means(self) -> np.ndarray:
        """`[n, d]`: each good photo's whitened mean patch."""

        def compute() -> np.ndarray:
            matrix = self._whitening  # first, as it embeds some of the same photos
            return np.array([rows.mean(0) for rows in self.store.watched(self._ordered)]) @ matrix

        return self.store.cache.fetch(self.store.key("label means", self._key), compute)

    @cached_property
    def _ordered(self) -> list[Photo]:
        return sorted(self.good, key=lambda photo: photo.sha256)

    @cached_property
    def _has_groups(self) -> bool:
        return len({photo.cluster for photo in self.good}) >= _LEAST_GROUPS

    def _group(self, photo: Photo) -> str:
        return photo.cluster if self._has_groups else photo.repeat_of or photo.sha256

    @cached_property
    def _key(self) -> str:
        return digest([(photo.key, self._group(photo)) for photo in self._ordered])

    @cached_property
    def _fold_of(self) -> dict[str, int]:
        groups = dict.fromkeys(map(self._group, self._ordered))
        return {group: at % _FOLDS for at, group in enumerate(groups)}

    @cached_property
    def _whitening(self) -> np.ndarray:
        def compute() -> np.ndarray:
            dim = self.store.shape[2]
            reduce = projection(dim, 0, _MOST_FEATURES)
            covariance = np.zeros((reduce.shape[1],) * 2)
            sample = self._ordered[:_WHITENED_ON]
            sizes = Counter(map(self._group, sample))
            usual_size = np.median([sizes[self._group(photo)] for photo in sample])
            for photo, rows in zip(sample, self.store.watched(sample), strict=True):
                # Many views of one defect must not make it look usual.
                weight = min(1, usual_size / sizes[self._group(photo)])
                centred = (rows - rows.mean(0)) @ reduce
                covariance += weight * (centred.T @ centred) / len(rows)
            return (reduce @ zca(covariance)).astype(np.float32)

        return self.store.cache.fetch(self.store.key("label whitening", self._key), compute)

    def _whitened(self, photos: Sequence[Photo]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each photo's patches less their mean, and that mean."""
        matrix = self._whitening  # first, as it embeds some of the same photos
        for rows in self.store.watched(photos):
            whitened = rows @ matrix
            mean = whitened.mean(0)
            yield whitened - mean, mean

    def _bank(self, fold: int) -> np.ndarray:
        photos = [photo for photo in self._ordered if self._fold_of[self._group(photo)] == fold]

        def compute() -> np.ndarray:
            return build_bank(
                (patches for patches, _ in self._whitened(photos)),
                lambda at: next(self._whitened([photos[at]]))[0],
                _ROWS_OF_A_FOLD,
                seed=0,
                scratch=self.store.cache.folder,
                device=self.store.device,
            )

        return self.store.cache.fetch(self.store.key("label bank", self._key, fold), compute)

    def _scores(self, photos: Sequence[Photo]) -> np.ndarray:
        indexes = {fold: self.store.search.index(self._bank(fold)) for fold in set(self._fold_of.values())}
        known = self._ordered[:_MOST_MEANS]
        known_groups = np.array([self._group(photo) for photo in known])
        known_means = self._means[:_MOST_MEANS]

        scores = []
        for photo, (patches, mean) in zip(photos, self._whitened(photos), strict=True):
            own_fold = self._fold_of.get(self._group(photo))
            by_fold = [index.distances(patches, 1) for fold, index in indexes.items() if fold != own_fold]
            # Photos of one kind of defect would vouch for each other, so the nearest folds are passed over.
            distances = np.sort(by_fold, 0)[max(1, len(by_fold) // 3)]
            farthest = np.sort(distances)[-math.ceil(_TOP_SHARE * len(distances)) :]
            to_means = np.sort(np.linalg.norm(known_means - mean, axis=1)[known_groups != self._group(photo)])
            scores.append((farthest.mean(), to_means[:_NEAREST_MEANS][-1]))
        return np.log(np.clip(scores, _LEAST_DISTANCE, None))
