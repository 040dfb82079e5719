"""Clopper and Pearson's exact 95% interval for a rate."""

from typing import Any

import numpy as np
from scipy.special import betaincinv

CONFIDENCE = 0.95


def upper_limit(count: Any, total: int) -> np.ndarray:
    """Of each count."""
    return np.where(
        count < total, betaincinv(count + 1, np.where(count < total, total - count, 1), (1 + CONFIDENCE) / 2), 1
    )


def interval(count: float, total: int) -> tuple[float, float]:
    return 1 - float(upper_limit(total - count, total)), float(upper_limit(count, total))
