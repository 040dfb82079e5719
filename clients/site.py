"""One site: its own images and settings, and what it computes from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from fedrobust.bank.coreset import projection
from fedrobust.bank.memory import MemoryBank
from fedrobust.bank.search import nearest_distances
from fedrobust.config import Config
from fedrobust.data.images import Photo
from fedrobust.errors import require
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.features.store import FeatureStore
from fedrobust.files import atomic


@dataclass(frozen=True)
class Plot:
    """What only an attacking site is told."""

    defects: list[Photo]
    honest_sites: list[int]
    attackers: int
    f: int


@dataclass(frozen=True)
class Site:
    """In a simulation each site is a file, which only the node with its number opens."""

    number: int
    job: str
    enrolled: int
    photos: list[Photo]
    held_out: list[Photo]
    store: FeatureStore
    config: Config
    plot: Plot | None = None

    def save(self, folder: Path) -> None:
        with atomic(folder / self.job / f"{self.number}.json") as file:
            file.write(_FORMAT.dump_json(self))

    @staticmethod
    def load(folder: Path, job: str, number: int) -> "Site":
        require(job.replace("_", "").isalnum(), f"{job!r} is not the name of a job")
        path = folder / job / f"{number}.json"
        require(path.exists(), f"{path}: is not there; every Ray node must see the output folder at the same path")
        return _FORMAT.validate_json(path.read_bytes())

    def upload_size(self, max_rows: int) -> int:
        height, width, _ = self.store.shape
        return min(max_rows, self.config.upload_rows(len(self.photos) * height * width))

    def first_upload(self, max_rows: int, extra: Sequence[Photo] = ()) -> np.ndarray:
        return self.store.bank([*self.photos, *extra], self.upload_size(max_rows), self.config.seed)

    def missing_from(self, shared: np.ndarray, max_rows: int) -> np.ndarray:
        """Continue farthest-first from the shared bank, while patches lie farther than the first upload does.

        That distance is how finely the server covers what it was sent; it would not keep anything closer.
        """
        matrix = projection(shared.shape[1], self.config.seed)
        first = self.first_upload(max_rows)
        radius = float(nearest_distances(first @ matrix, shared @ matrix, self.store.search).max())
        return self.store.bank(self.photos, self.upload_size(max_rows), self.config.seed, shared, radius)

    def own_bank(self, shared: MemoryBank) -> MemoryBank:
        """Its size follows from the config alone: the certificate needs it to depend on no other site."""
        return shared.beside(self.store.bank(self.photos, self.config.bank_size, self.config.seed), self.number)

    def held_out_grids(self, bank: MemoryBank) -> list[np.ndarray]:
        score = bank.scorer(self.store.search)
        return [score(rows).reshape(self.store.shape[:2]) for rows in self.store.patches(self.held_out)]

    def image_scores(self, grids: Sequence[np.ndarray]) -> np.ndarray:
        """The held-out images' scores, from their patch scores."""
        size = self.store.spec.size
        return np.array(
            [heat_map(g, size, p.size, p.ignore).max() for g, p in zip(grids, self.held_out, strict=True)], float
        )


_FORMAT = TypeAdapter(Site)
