"""Checks that all shapes of update share. A failure's text says what the site did."""

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.limits import MAX_FEATURE_VALUE, MAX_IMAGES_PER_SITE
from fedrobust.updates.messages import Update


def finite_floats(array: np.ndarray, what: str) -> np.ndarray:
    require(array.dtype.kind == "f", f"sent {what} that does not hold floats")
    require(np.isfinite(array).all(), f"sent NaN or infinity in {what}")
    require(float(np.abs(array).max(initial=0)) <= MAX_FEATURE_VALUE, f"sent enormous values in {what}")
    return array


def claimed_images(update: Update) -> int:
    count = 1 if update.images is None else update.images
    if not isinstance(count, int) or not 1 <= count <= MAX_IMAGES_PER_SITE:
        raise FedRobustError(f"claimed an impossible number of images: {count!r:.40}")
    return count
