"""What a private site releases: sums over its images, to which each image adds a vector of length at most 1."""

from collections.abc import Iterable

import numpy as np

from fedrobust.privacy.gaussian import secret_noise

COUNT, MOMENTS, SCORES, ROWS = "count", "moments", "scores", "rows"
LOG_SCORES = np.arange(-10, 8, 0.03)
BUMP_WIDTH = 0.06


def unit(vector: np.ndarray) -> np.ndarray:
    """At length 1, or zero. This alone bounds an image's influence, whatever the image or the server's matrix."""
    with np.errstate(all="ignore"):
        scaled = vector / np.abs(vector).max()
        scaled /= np.linalg.norm(scaled)
    return scaled if np.isfinite(scaled).all() else np.zeros(len(vector))


def _triangle(dim: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The upper triangle, weighted so that its length is the whole matrix's Frobenius norm."""
    rows, columns = np.triu_indices(dim)
    return (rows, columns), np.where(rows == columns, 1, np.sqrt(2))


def moment_share(patches: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The second moments of one image's mapped patches. Only their shape is kept, not their scale."""
    with np.errstate(all="ignore"):
        mapped = patches @ matrix
        index, weights = _triangle(matrix.shape[1])
        return unit((mapped.T @ mapped)[index] * weights)


def moment_matrix(vector: np.ndarray, dim: int) -> np.ndarray:
    index, weights = _triangle(dim)
    matrix = np.empty((dim, dim))
    matrix[index] = matrix[index[::-1]] = vector / weights
    return matrix


def score_share(score: float) -> np.ndarray:
    """A bump at the score's logarithm, on a fixed grid: a smooth histogram entry."""
    centre = np.clip(np.log(max(score, 1e-30)), LOG_SCORES[0], LOG_SCORES[-1])
    return unit(np.exp(-0.5 * ((LOG_SCORES - centre) / BUMP_WIDTH) ** 2))


def release_length(statistic: str, dim: int) -> int:
    return {COUNT: 1, MOMENTS: dim * (dim + 1) // 2, SCORES: len(LOG_SCORES)}[statistic]


def total(shares: Iterable[np.ndarray], length: int) -> np.ndarray:
    return sum(shares, np.zeros(length))


def with_noise(exact: np.ndarray, std: float) -> np.ndarray:
    return exact.astype(np.float64, casting="safe") + std * secret_noise(exact.shape)
