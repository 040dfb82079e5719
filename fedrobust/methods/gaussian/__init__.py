"""A Gaussian of good patches: sums of second moments."""

from fedrobust.methods.gaussian.method import Gaussian

__all__ = ["Gaussian"]
