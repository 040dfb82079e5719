"""A memory bank, and how it scores patches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedrobust.bank.search import Search, row_distances
from fedrobust.errors import require
from fedrobust.hashing import digest

NO_SITE = -1
# A narrower witness decides a patch only where it is clearly nearer than a broader one: a site's own bank
# against the shared one, and a bare quorum against the median site. docs/robustness.md says how these were
# chosen. Stored models are scored with them, so changing either takes a new format version.
_OWN_WEIGHT = 1.2
_QUORUM_WEIGHT = 1.4
Scorer = Callable[[np.ndarray], np.ndarray]


def clip_rows(rows: np.ndarray, norm: float) -> np.ndarray:
    """Each row scaled by `min(1, norm / its length)`."""
    return rows * (norm / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), norm))


class OwnMeanPatch:
    """The floor that a model must beat: with no training data, a patch scores its distance to its image's mean."""

    key, quorum, rows = "own mean patch", None, ()

    def combine(self, distances: np.ndarray, shift: int = 0) -> np.ndarray:
        return distances[0]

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
        consensus: With `quorum`, a higher rank among the sites, which decides unless the quorum is clearly nearer.
        matrix: A linear map applied to patches before the search; `rows` are in its output space.
        clip: A length that patches are clipped to before the search.
    """

    rows: np.ndarray
    sites: np.ndarray
    quorum: int | None = None
    neighbors: int = 1
    matrix: np.ndarray | None = None
    clip: float | None = None
    consensus: int | None = None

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
        return digest(self.rows, groups, self.quorum, self.neighbors, self.matrix, self.clip, self.consensus)

    @property
    def input_dim(self) -> int:
        return self.rows.shape[1] if self.matrix is None else len(self.matrix)

    def take(self, index: np.ndarray) -> "MemoryBank":
        return replace(self, rows=self.rows[index], sites=self.sites[index])

    def transform(self, patches: np.ndarray) -> np.ndarray:
        patches = patches if self.clip is None else clip_rows(patches, self.clip)
        return patches if self.matrix is None else patches @ self.matrix

    def beside(self, rows: np.ndarray, site: int) -> "MemoryBank":
        """A site's own rows as a bank whose distances are on this bank's scale."""
        sites = np.full(len(rows), site, np.int64)
        return replace(self, rows=self.transform(rows), sites=sites, quorum=None, consensus=None)

    @cached_property
    def parts(self) -> list["MemoryBank"]:
        """The banks that are searched separately."""
        if self.quorum is None:
            return [self]
        plain = replace(self, quorum=None, consensus=None)
        return [plain.take(self.sites == site) for site in np.unique(self.sites)]

    def combine(self, distances: np.ndarray, shift: int = 0) -> np.ndarray:
        """Scores from the distances to the parts, sorted along the first axis. An absent site is infinitely far.

        Replacing k sites moves each order statistic by at most k places, so shifts of -k and k bound the score.
        """

        def ranked(rank: int) -> np.ndarray:
            if 0 <= rank + shift < len(distances):
                return distances[rank + shift]
            return np.full_like(distances[0], 0 if rank + shift < 0 else np.inf)

        vouched = ranked(self.quorum or 0)
        return vouched if self.consensus is None else np.minimum(ranked(self.consensus), _QUORUM_WEIGHT * vouched)

    def scorer(self, search: Search) -> Scorer:
        """A function from patches `[..., d]` to scores `[...]`."""
        if self.quorum is not None:
            scorers = [part.scorer(search) for part in self.parts]
            return lambda patches: self.combine(np.sort([score(patches) for score in scorers], 0))
        index, k = search.index(self.rows), min(self.neighbors, len(self.rows))

        def score(patches: np.ndarray) -> np.ndarray:
            queries = self.transform(patches.reshape(-1, patches.shape[-1]))
            distances = [row_distances(queries, self.rows[found]) for found in index.nearest(queries, k).T]
            return np.mean(distances, 0).reshape(patches.shape[:-1])

        return score
