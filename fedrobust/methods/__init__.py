"""The ways to learn a detector together. Each is a folder, and all else knows them only as a `Method`."""

from fedrobust.methods.base import Method
from fedrobust.methods.images import HeldOut, SiteImages
from fedrobust.methods.settings import Settings
from fedrobust.updates import PerImageVectors, Rows, Sums, Weights

__all__ = ["HeldOut", "Method", "PerImageVectors", "Rows", "Settings", "SiteImages", "Sums", "Weights"]
