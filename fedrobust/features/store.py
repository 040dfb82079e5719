"""Patch features and banks of photos, each computed once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.bank.search import Search
from fedrobust.core import __version__
from fedrobust.core.hashing import digest
from fedrobust.core.parallel import read_ahead
from fedrobust.core.progress import Advance, check_cancelled
from fedrobust.data.ignore import watched_patches
from fedrobust.data.images import Photo
from fedrobust.data.specks import Steps, speck_contrasts
from fedrobust.features.cache import ArrayCache
from fedrobust.features.embedder import Embedder
from fedrobust.features.spec import FeatureSpec

_embedder = lru_cache(maxsize=2)(Embedder)


@dataclass(frozen=True)
class FeatureStore:
    """Plain settings, so that it can be handed to a worker process."""

    spec: FeatureSpec
    weights: Path
    cache: ArrayCache
    search: Search
    device: str = "cpu"
    batch_size: int = 32
    decode_threads: int = 1
    onnx: Path | None = None

    @cached_property
    def _prefix(self) -> str:
        return digest(__version__, self.spec, self.embedder.in_torch)

    def key(self, *parts: object) -> str:
        return digest(self._prefix, *parts)

    @property
    def embedder(self) -> Embedder:
        return _embedder(self.spec, self.weights, self.device, self.batch_size, self.onnx)

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """(grid height, grid width, features). Measured on a blank image, which also tries the weights."""

        def blank() -> np.ndarray:
            return next(self.embedder.embed([np.zeros((*self.spec.size[::-1], 3), np.float32)]))

        height, width, dim = self.cache.fetch(self.key("blank"), blank).shape
        return height, width, dim

    def probes(self) -> np.ndarray:
        """`[n, h, w, d]`: the patches of the probe images."""
        return self.cache.fetch(self.key("probes"), self.embedder.probes)

    def patches(self, photos: Sequence[Photo], keep: bool = True) -> Iterator[np.ndarray]:
        """Each photo's `[h * w, d]` rows. With `keep` false, new ones are not written to the cache."""
        keys = [self.key(photo.key) for photo in photos]
        missing = {i: photo for i, photo in enumerate(photos) if not self.cache.path(keys[i]).exists()}
        fresh = self._embed(list(missing.values()))
        for i, key in enumerate(keys):
            check_cancelled()
            rows = None if i in missing else self.cache.get(key)
            if rows is None:
                rows = next(fresh if i in missing else self._embed([photos[i]]))
                if keep:
                    self.cache.put(key, rows)
            yield rows

    def contrasts(self, photo: Photo, steps: Steps) -> np.ndarray:
        """The photo's `speck_contrasts`."""
        check_cancelled()
        key = self.key("specks", photo.key, steps)
        return self.cache.fetch(key, lambda: speck_contrasts(photo.view(), self.shape, steps))

    def with_contrasts(self, patches: np.ndarray, photo: Photo, steps: Steps) -> np.ndarray:
        return np.dstack([patches, self.contrasts(photo, steps)]) if steps else patches

    def features(self, photos: Sequence[Photo], steps: Steps, keep: bool = True) -> Iterator[np.ndarray]:
        """What a model with these `speck_steps` scores of each photo."""
        for photo, rows in zip(photos, self.patches(photos, keep), strict=True):
            yield self.with_contrasts(rows.reshape(self.shape), photo, steps)

    def grids(self, photos: Sequence[Photo]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each photo's patches `[h, w, d]`, and `[h, w]`: those that no ignore mask covers."""
        for photo, rows in zip(photos, self.patches(photos), strict=True):
            yield rows.reshape(self.shape), watched_patches(photo.ignore, self.shape)

    def watched(self, photos: Sequence[Photo]) -> Iterator[np.ndarray]:
        """The rows that a model may learn from."""
        return (patches[watched] for patches, watched in self.grids(photos))

    def _embed(self, photos: list[Photo]) -> Iterator[np.ndarray]:
        prepared = read_ahead(lambda photo: self.embedder.prepare(photo.view()), photos, self.decode_threads)
        return (grid.reshape(-1, grid.shape[2]) for grid in self.embedder.embed(prepared))

    def bank(
        self,
        photos: Sequence[Photo],
        k: int,
        seed: int,
        start: np.ndarray | None = None,
        radius: float | None = None,
        advance: Advance = check_cancelled,
    ) -> np.ndarray:
        """The coreset of these photos' patches: see `build_bank`. A smaller one is the head of a larger."""
        k = min(k, len(photos) * self.shape[0] * self.shape[1])
        may_end_early = radius is not None or any(photo.ignore_file for photo in photos)
        key = self.key("bank", [photo.key for photo in photos], k if may_end_early else None, seed, start, radius)
        rows = self.cache.get(key)
        if rows is None or (len(rows) < k and not may_end_early):
            rows = build_bank(
                self.watched(photos),
                lambda i: next(self.watched([photos[i]])),
                k,
                seed,
                start=start,
                radius=radius,
                scratch=self.cache.folder,
                advance=advance,
                device=self.device,
            )
            self.cache.put(key, rows)
        return rows[:k]
