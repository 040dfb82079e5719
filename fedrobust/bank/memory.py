"""A memory bank, and how it scores patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedrobust.bank.search import Search, row_distances
from fedrobust.errors import require
from fedrobust.files import digest

NO_SITE = -1
# A site's own bank covers its images more finely than its share of the shared one does. Unweighted it
# would decide nearly every patch; weighted, it decides only where it knows clearly better.
# Stored models are scored with this value, so changing it takes a new format version.
_OWN_WEIGHT = 1.2
Scorer = Callable[[np.ndarray], np.ndarray]


def clip_rows(rows: np.ndarray, norm: float) -> np.ndarray:
    """Each row scaled by `min(1, norm / its length)`."""
    return rows * (norm / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), norm))


class OwnMeanPatch:
    """The floor that a model must beat: with no training data, a patch scores its distance to its image's mean."""

    key, quorum, rows = "own mean patch", None, ()

    @property
    def parts(self) -> list["OwnMeanPatch"]:
        return [self]

    def scorer(self, search: Search) -> Scorer:
        """Takes `[..., patches of one image, d]`."""
        return lambda patches: row_distances(patches, patches.mean(-2, keepdims=True))


def with_own(shared: np.ndarray, own: np.ndarray) -> np.ndarray:
    """A site's patch scores when it keeps its own bank beside the shared one."""
    return np.minimum(shared, _OWN_WEIGHT * own)


@dataclass(frozen=True, eq=False)
class MemoryBank:
    """A patch scores its distance to the nearest row, or its mean distance to the `neighbors` nearest.

    Attributes:
        rows: `[n, d]` float32.
        sites: The site that each row came from, or -1 where a row blends several.
        quorum: If set, each site's rows are searched apart, and a patch scores its distance to the
            (quorum + 1)-th nearest site.
        matrix: A linear map applied to patches before the search; `rows` are in its output space.
        clip: A length that patches are clipped to before the search.
    """

    rows: np.ndarray
    sites: np.ndarray
    quorum: int | None = None
    neighbors: int = 1
    matrix: np.ndarray | None = None
    clip: float | None = None

    def __post_init__(self) -> None:
        require(
            self.rows.ndim == 2 and len(self.rows) and np.isfinite(self.rows).all(),
            "a bank needs at least one row, and finite values",
        )
        require(self.sites.shape == (len(self.rows),), "a bank needs one site number for each row")
        require(
            self.matrix is None or (self.matrix.shape[1:] == self.rows.shape[1:] and np.isfinite(self.matrix).all()),
            "a bank's linear map must be finite and give rows of the bank's width",
        )
        require(
            self.quorum is None or len(np.unique(self.sites)) > self.quorum,
            f"scoring with a quorum of {self.quorum} needs the rows of more sites than that",
        )

    @classmethod
    def of(cls, rows: np.ndarray, site: int = NO_SITE, neighbors: int = 1) -> "MemoryBank":
        return cls(np.asarray(rows, np.float32), np.full(len(rows), site, np.int64), neighbors=neighbors)

    @classmethod
    def joined(cls, banks: Sequence[np.ndarray], sites: Sequence[int]) -> "MemoryBank":
        origins = np.repeat(np.array(sites, np.int64), [len(bank) for bank in banks])
        return cls(np.concatenate(banks, dtype=np.float32), origins)

    @cached_property
    def key(self) -> str:
        """Equal for banks that give equal scores."""
        groups = None if self.quorum is None else self.sites
        return digest(self.rows, groups, self.quorum, self.neighbors, self.matrix, self.clip)

    @property
    def input_dim(self) -> int:
        return self.rows.shape[1] if self.matrix is None else len(self.matrix)

    @property
    def is_tame(self) -> bool:
        """No image's score can overflow."""
        return all(np.abs(array).max() <= 1e6 for array in (self.rows, self.matrix) if array is not None)

    def take(self, index: np.ndarray) -> "MemoryBank":
        return replace(self, rows=self.rows[index], sites=self.sites[index])

    def transform(self, patches: np.ndarray) -> np.ndarray:
        patches = patches if self.clip is None else clip_rows(patches, self.clip)
        return patches if self.matrix is None else patches @ self.matrix

    def beside(self, rows: np.ndarray, site: int) -> "MemoryBank":
        """A site's own rows as a bank whose distances are on this bank's scale."""
        return replace(self, rows=self.transform(rows), sites=np.full(len(rows), site, np.int64), quorum=None)

    @cached_property
    def parts(self) -> list["MemoryBank"]:
        """The banks that are searched separately."""
        if self.quorum is None:
            return [self]
        plain = replace(self, quorum=None)
        return [plain.take(self.sites == site) for site in np.unique(self.sites)]

    def scorer(self, search: Search) -> Scorer:
        """A function from patches `[..., d]` to scores `[...]`."""
        if (rank := self.quorum) is not None:
            scorers = [part.scorer(search) for part in self.parts]
            return lambda patches: np.partition([score(patches) for score in scorers], rank, 0)[rank]
        index, k = search.index(self.rows), min(self.neighbors, len(self.rows))

        def score(patches: np.ndarray) -> np.ndarray:
            queries = self.transform(patches.reshape(-1, patches.shape[-1]))
            distances = [row_distances(queries, self.rows[found]) for found in index.nearest(queries, k).T]
            return np.mean(distances, 0).reshape(patches.shape[:-1])

        return score
