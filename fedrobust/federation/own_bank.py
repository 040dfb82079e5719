"""Builds a site's sharp bank from its photos, and measures its good images by banks that have not seen them."""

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
from fedrobust.detector.scoring import Scoring
from fedrobust.features.store import FeatureStore
from fedrobust.models.base import Model
from fedrobust.models.merge import thin
from fedrobust.models.sharp_bank import Measured, SharpBank, centred_rows, whitening


@dataclass(frozen=True)
class OwnBank:
    store: FeatureStore
    photos: Sequence[Photo]
    size: int
    seed: int

    @cached_property
    def _key(self) -> str:
        return digest([photo.key for photo in self.photos])

    @cached_property
    def _whitening(self) -> list[np.ndarray]:
        store, dim = self.store, self.store.shape[2]
        found = store.cache.fetch(store.key("whitening", self._key), lambda: whitening(store.grids(self.photos)))
        return np.split(found, [dim, 2 * dim])

    def rows(self, count: int) -> np.ndarray:
        """`centred_rows`, in the order in which they cover the whitened patches best."""
        store, matrix, size = self.store, self._whitening[0], max(count, self.size)

        def select() -> np.ndarray:
            return build_bank(
                (centred_rows(*grid)[:, : len(matrix)] @ matrix for grid in store.grids(self.photos)),
                lambda i: centred_rows(*next(store.grids([self.photos[i]]))),
                size,
                self.seed,
                scratch=store.cache.folder,
                device=store.device,
            )

        return store.cache.fetch(store.key("centred rows", self._key, size, self.seed), select)[:count]

    @cached_property
    def bank(self) -> SharpBank:
        matrix, axes, means = self._whitening
        rows, watched = self.rows(self.size)[:, : len(matrix)], watched_patches(self.photos[0].ignore, self.store.shape)
        return SharpBank(rows.copy(), thin(means, self.size, self.seed), matrix, means.mean(0), axes, watched)

    def owners(self, photos: Sequence[Photo]) -> tuple[np.ndarray, np.ndarray]:
        """For each of the bank's rows, and each of its means: the position among `photos` of its image, or -1."""
        matrix, _, means = self._whitening
        position = {photo: at for at, photo in enumerate(photos)}
        owner = {mean.tobytes(): position.get(photo, -1) for photo, mean in zip(self.photos, means, strict=True)}
        means_of_rows = self.rows(self.size)[:, len(matrix) :]
        of_rows = [owner.get(mean.tobytes(), -1) for mean in means_of_rows]
        return np.array(of_rows), np.array([owner[mean.tobytes()] for mean in self.bank.means])

    def out_of_fold(self, folds: Sequence[Sequence[Photo]], shared: Model | None, site: int) -> Measured:
        """Each fold's images, by the bank of the site's other images."""
        packed = []
        for fold in folds:
            rest = replace(self, photos=all_but(self.photos, fold))
            packed.append(_packed(self.store, rest.bank.beside(shared, site), fold))
        return self.bank.read(np.concatenate(packed))


def _packed(store: FeatureStore, bank: SharpBank, photos: Sequence[Photo]) -> np.ndarray:
    """Pooled photos may have come from sites with different ignore masks."""
    found = [np.empty((0, sum(bank.layout)), np.float32)]
    for _, alike in groupby(photos, lambda photo: photo.ignore_file):
        run = list(alike)
        masked = replace(bank, watched=watched_patches(run[0].ignore, store.shape))
        found.append(Scoring(store, keep=True).grids(masked, run))
    return np.concatenate(found)


def measured(store: FeatureStore, bank: SharpBank, photos: Sequence[Photo]) -> Measured:
    return bank.read(_packed(store, bank, photos))
