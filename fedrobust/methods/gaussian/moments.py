"""Second moments as a vector whose length is the matrix's Frobenius norm."""

import numpy as np

MOMENTS = "moments"


def _triangle(dim: int) -> tuple[tuple[np.ndarray, ...], np.ndarray]:
    """The indices of the upper triangle, and the weights that make up for the lower one."""
    rows, columns = np.triu_indices(dim)
    return (rows, columns), np.where(rows == columns, 1, np.sqrt(2))


def moment_vector(rows: np.ndarray) -> np.ndarray:
    """The second moments of rows `[n, d]`, at length 1."""
    index, weights = _triangle(rows.shape[1])
    moments = (rows.T @ rows)[index] * weights
    return moments / (np.linalg.norm(moments) or 1)


def moment_matrix(vector: np.ndarray, dim: int) -> np.ndarray:
    index, weights = _triangle(dim)
    matrix = np.empty((dim, dim))
    matrix[index] = vector / weights
    matrix[index[::-1]] = vector / weights
    return matrix
