"""Builds a site's bank from its photos, and measures photos with it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.core.hashing import digest
from fedrobust.data.holdout import all_but
from fedrobust.data.ignore import watched_patches
from fedrobust.data.images import Photo
from fedrobust.features.store import FeatureStore
from fedrobust.methods.lessons.bank import Measurements, Statistics, WhitenedBank, centred_rows
from fedrobust.models.base import Model
from fedrobust.models.merge import thin
from fedrobust.scoring.cached import Scoring

NOT_MEASURED = -1


@dataclass(frozen=True)
class BankBuilder:
    """The bank of at most `size` rows that these good photos give."""

    store: FeatureStore
    photos: Sequence[Photo]
    size: int
    seed: int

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
    def bank(self) -> WhitenedBank:
        statistics = self._statistics
        return WhitenedBank(
            rows=self.rows(self.size)[:, : self.store.shape[2]].copy(),
            means=thin(statistics.means, self.size, self.seed),
            matrix=statistics.centred_whitening,
            origin=statistics.means.mean(0),
            axes=statistics.plain_whitening,
            watched=watched_patches(self.photos[0].ignore, self.store.shape),
        )

    def photo_of_each_row(self, measured: Sequence[Photo]) -> np.ndarray:
        """For each of the bank's rows, the position of its photo among the `measured`."""
        return self._photo_of_each(self.rows(self.size)[:, self.store.shape[2] :], measured)

    def photo_of_each_mean(self, measured: Sequence[Photo]) -> np.ndarray:
        return self._photo_of_each(self.bank.means, measured)

    def _photo_of_each(self, means: np.ndarray, measured: Sequence[Photo]) -> np.ndarray:
        position_of = {photo: position for position, photo in enumerate(measured)}
        by_mean = {
            mean.tobytes(): position_of.get(photo, NOT_MEASURED)
            for photo, mean in zip(self.photos, self._statistics.means, strict=True)
        }
        return np.array([by_mean.get(mean.tobytes(), NOT_MEASURED) for mean in means])

    def without(self, fold: Sequence[Photo]) -> WhitenedBank:
        """The bank of the site's other photos."""
        return replace(self, photos=all_but(self.photos, fold)).bank

    def measure_out_of_fold(self, folds: Sequence[Sequence[Photo]], shared: Model | None, site: int) -> Measurements:
        """Each fold's photos, measured by the bank of the site's other photos."""
        packed = [_packed(self.store, self.without(fold).with_other_sites(shared, site), fold) for fold in folds]
        return self.bank.unpack(np.concatenate(packed))


def _packed(store: FeatureStore, bank: WhitenedBank, photos: Sequence[Photo]) -> np.ndarray:
    """The photos' packed rows. Pooled photos may have come from sites with different ignore masks."""
    packed = [np.empty((0, sum(bank.layout)), np.float32)]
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
