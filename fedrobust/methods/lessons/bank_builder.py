"""Builds a site's bank from its photos, and measures photos with it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.core.hashing import digest
from fedrobust.data.holdout import all_but, cluster_numbers
from fedrobust.data.ignore import watched_patches
from fedrobust.data.images import Photo
from fedrobust.data.specks import Steps, steps_for
from fedrobust.data.variation import COPIES
from fedrobust.features.store import FeatureStore
from fedrobust.methods.lessons.bank import Measurements, Statistics, WhitenedBank, centred_rows
from fedrobust.methods.lessons.layout import Layout, leading_axes
from fedrobust.methods.lessons.specks import SpeckLimits
from fedrobust.models.base import Model
from fedrobust.models.merge import thin
from fedrobust.scoring.cached import Scoring

NOT_MEASURED = -1
_VARIED_ROWS = 0.3  # of the bank's size, on top of it
_FORGIVEN = 0.8  # of a shift of the mean patch that is like those of the copies
_MOST_EXEMPLARS = 48
_MOST_FOR_SPECKS = 200  # photos


class BankOrigins(NamedTuple):
    """For each of a bank's rows, mean patches and exemplars, the position of its photo among the measured ones."""

    rows: np.ndarray
    means: np.ndarray
    exemplars: np.ndarray


@dataclass(frozen=True)
class BankBuilder:
    """The bank that these good photos give: at most `size` rows of them, and some more of their varied copies.

    Attributes:
        whole: The builder of all the site's photos, if these are only some. It settles what all their banks hold.
    """

    store: FeatureStore
    photos: Sequence[Photo]
    size: int
    seed: int
    smallest_defect: float | None = None
    whole: "BankBuilder | None" = None

    @cached_property
    def _key(self) -> str:
        return digest([photo.key for photo in self.photos])

    @cached_property
    def _statistics(self) -> Statistics:
        store = self.store
        key = store.key("whitening", self._key)
        stacked = store.cache.fetch(key, lambda: np.vstack(Statistics.of(store.grids(self.photos))))
        dim = store.shape[2]
        return Statistics(stacked[:dim], stacked[dim : 2 * dim], stacked[2 * dim :])

    def rows(self, count: int) -> np.ndarray:
        """That many `centred_rows`, in the order in which they cover the whitened patches best."""
        store = self.store
        matrix = self._statistics.centred_whitening
        size = max(count, self.size)

        def rows_of(position: int) -> np.ndarray:
            return centred_rows(*next(store.grids([self.photos[position]])))

        def select() -> np.ndarray:
            whitened = (centred_rows(*grid)[:, : len(matrix)] @ matrix for grid in store.grids(self.photos))
            return build_bank(whitened, rows_of, size, self.seed, scratch=store.cache.folder, device=store.device)

        return store.cache.fetch(store.key("centred rows", self._key, size, self.seed), select)[:count]

    @cached_property
    def _shuffled(self) -> list[Photo]:
        """The photos in an order that one more photo hardly changes."""
        return sorted(self.photos, key=lambda photo: photo.sha256)

    @cached_property
    def copies(self) -> list[Photo]:
        """Copies of some photos under other light, moved, blurred or noisy."""
        return [self._shuffled[number % len(self.photos)].varied(number) for number in range(COPIES)]

    @cached_property
    def _copies_means(self) -> np.ndarray:
        def means() -> np.ndarray:
            return np.array([rows.mean(0) for rows in self.store.watched(self.copies)])

        return self.store.cache.fetch(self.store.key("means of copies", self._key), means)

    @cached_property
    def _copies_shifts(self) -> np.ndarray:
        """`[copies, d]`: how each copy's mean patch differs from its photo's."""
        by_photo = {photo.sha256: mean for photo, mean in zip(self.photos, self._statistics.means, strict=True)}
        return self._copies_means - np.array([by_photo[copy.sha256] for copy in self.copies])

    def _mean_matrix(self, shifts: np.ndarray) -> np.ndarray:
        matrix = self._statistics.centred_whitening
        directions = np.linalg.qr((shifts @ matrix).T).Q
        return np.asarray(matrix - _FORGIVEN * matrix @ directions @ directions.T, np.float32)

    @cached_property
    def _copies_rows(self) -> np.ndarray:
        """`[rows, d + 1]`: the copies' centred patches that the bank covers worst, beside their copy's number."""
        store = self.store
        matrix = self._statistics.centred_whitening

        def rows_of(number: int) -> np.ndarray:
            centred = next(store.watched([self.copies[number]])) - self._copies_means[number]
            return np.column_stack([centred, np.full(len(centred), number, np.float32)])

        def select() -> np.ndarray:
            whitened = (rows_of(number)[:, :-1] @ matrix for number in range(len(self.copies)))
            start = self.rows(self.size)[:, : len(matrix)] @ matrix
            count = math.ceil(_VARIED_ROWS * len(start))
            return build_bank(
                whitened, rows_of, count, self.seed, start=start, scratch=store.cache.folder, device=store.device
            )

        return store.cache.fetch(store.key("rows of copies", self._key, self.size, self.seed), select)

    @cached_property
    def _watched(self) -> np.ndarray:
        return watched_patches(self.photos[0].ignore, self.store.shape)

    @property
    def _exemplars(self) -> list[Photo]:
        return self._shuffled[:_MOST_EXEMPLARS]

    @cached_property
    def _layout(self) -> Layout:
        return Layout.of(leading_axes(self._statistics.centred_whitening), self.store.grids(self._exemplars))

    @cached_property
    def _has_fixed_layout(self) -> bool:
        def find_out() -> np.ndarray:
            return np.array([self._layout.is_fixed(self._watched, cluster_numbers(self._exemplars))])

        key = self.store.key("fixed layout", self._key, cluster_numbers(self._exemplars))
        return bool(self.store.cache.fetch(key, find_out)[0])

    @cached_property
    def _speck_steps(self) -> Steps:
        frame = statistics.mode(photo.view_size for photo in self._shuffled)
        return steps_for(frame, self.store.shape, self.smallest_defect)

    def _specks(self, steps: Steps) -> SpeckLimits:
        contrasts = [self.store.contrasts(photo, steps) for photo in self._shuffled[:_MOST_FOR_SPECKS]]
        return SpeckLimits.of(np.array(contrasts), steps)

    @cached_property
    def bank(self) -> WhitenedBank:
        whole = self.whole or self
        found = self._statistics
        own = {photo.sha256 for photo in self.photos}
        is_own = np.array([copy.sha256 in own for copy in whole.copies])
        of_copies = whole._copies_rows[is_own[whole._copies_rows[:, -1].astype(int)], :-1]
        return WhitenedBank(
            rows=np.vstack([self.rows(self.size)[:, : self.store.shape[2]], of_copies]),
            means=np.vstack([self._means, whole._copies_means[is_own]]),
            matrix=found.centred_whitening,
            origin=found.means.mean(0),
            axes=found.plain_whitening,
            watched=self._watched,
            mean_matrix=self._mean_matrix(whole._copies_shifts[is_own]),
            layout=self._layout if whole._has_fixed_layout else None,
            specks=self._specks(whole._speck_steps),
        )

    @cached_property
    def _means(self) -> np.ndarray:
        return thin(self._statistics.means, self.size, self.seed)

    def origins(self, measured: Sequence[Photo]) -> BankOrigins:
        position_of = {photo.sha256: position for position, photo in enumerate(measured)}

        def positions(photos: Sequence[Photo]) -> np.ndarray:
            return np.array([position_of.get(photo.sha256, NOT_MEASURED) for photo in photos], np.int64)

        by_mean = dict(zip(map(np.ndarray.tobytes, self._statistics.means), positions(self.photos), strict=True))
        of_rows = [by_mean.get(mean.tobytes(), NOT_MEASURED) for mean in self.rows(self.size)[:, self.store.shape[2] :]]
        of_copies = positions(self.copies)
        return BankOrigins(
            rows=np.hstack([of_rows, of_copies[self._copies_rows[:, -1].astype(int)]]),
            means=np.hstack([[by_mean.get(mean.tobytes(), NOT_MEASURED) for mean in self._means], of_copies]),
            exemplars=positions(self._exemplars if self._has_fixed_layout else []),
        )

    def without(self, fold: Sequence[Photo]) -> WhitenedBank:
        """The bank of the site's other photos."""
        return replace(self, photos=all_but(self.photos, fold), whole=self).bank

    def measure_out_of_fold(self, folds: Sequence[Sequence[Photo]], shared: Model | None, site: int) -> Measurements:
        """Each fold's photos, measured by the bank of the site's other photos."""
        packed = [_packed(self.store, self.without(fold).with_other_sites(shared, site), fold) for fold in folds]
        return self.bank.unpack(np.concatenate(packed))


def _packed(store: FeatureStore, bank: WhitenedBank, photos: Sequence[Photo]) -> np.ndarray:
    """The photos' packed rows. Pooled photos may have come from sites with different ignore masks."""
    packed = [np.empty((0, sum(bank.lengths)), np.float32)]
    for _, with_one_mask in groupby(photos, lambda photo: photo.ignore_file):
        run = list(with_one_mask)
        masked = bank.watching(watched_patches(run[0].ignore, store.shape))
        packed.append(Scoring(store, keep=True).grids(masked, run))
    return np.concatenate(packed)


def measure(store: FeatureStore, bank: WhitenedBank, photos: Sequence[Photo]) -> Measurements:
    return bank.unpack(_packed(store, bank, photos))


def distances(store: FeatureStore, bank: WhitenedBank, photos: Sequence[Photo]) -> np.ndarray:
    """`[photos, h w]`: each patch's distance to the bank, or 0 where it is ignored."""
    return bank.patch_distances(_packed(store, bank, photos))
