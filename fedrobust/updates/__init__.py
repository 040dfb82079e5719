"""The shapes of an update: rows, a vector for each image, and weights.

Each shape has one file, with its checks, its defences and its noise. No method repeats any of that.
"""

from fedrobust.updates.base import Round
from fedrobust.updates.rows import Rows
from fedrobust.updates.vectors import PerImageVectors, Sums
from fedrobust.updates.weights import Weights

__all__ = ["PerImageVectors", "Round", "Rows", "Sums", "Weights"]
