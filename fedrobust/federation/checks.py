"""Nothing that a site sends is used before it has passed these checks. A failure's text says what the site did."""

import math

import numpy as np

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.limits import MAX_FEATURE_VALUE, MAX_IMAGES_PER_SITE
from fedrobust.federation.messages import Update
from fedrobust.models.false_alarms import GoodScores


def _floats(array: np.ndarray, what: str) -> np.ndarray:
    require(array.dtype.kind == "f", f"sent {what} that does not hold floats")
    require(np.isfinite(array).all(), f"sent NaN or infinity in {what}")
    require(float(np.abs(array).max(initial=0)) <= MAX_FEATURE_VALUE, f"sent enormous values in {what}")
    return array


def claimed_images(update: Update) -> int:
    count = 1 if update.images is None else update.images
    if not isinstance(count, int) or not 1 <= count <= MAX_IMAGES_PER_SITE:
        raise FedRobustError(f"claimed an impossible number of images: {count!r:.40}")
    return count


def rows(update: Update, max_rows: int) -> np.ndarray:
    sent = _floats(update.values, "a bank")
    require(sent.ndim == 2 and sent.shape[1], f"sent a bank of shape {list(sent.shape)}, not [rows, features]")
    require(len(sent) <= max_rows, f"sent an oversize bank: {len(sent)} rows, over {max_rows}")
    return sent.astype(np.float32, copy=False)


def images_behind(update: Update, max_rows: int, rows_per_image: float) -> int:
    """The count that a site's first upload claims, if its rows bear that out."""
    sent = len(update.values)
    require(sent, "sent an empty bank")
    count = claimed_images(update)
    require(
        sent >= min(max_rows, math.floor(rows_per_image * count)),
        f"claimed {count} images, more than its {sent} rows can stand for",
    )
    return count


def vector(update: Update, length: int) -> np.ndarray:
    sent = _floats(update.values, "a sum")
    require(sent.shape == (length,), f"sent a sum of shape {list(sent.shape)}, not [{length}]")
    return sent


def scores(update: Update, images: int) -> GoodScores:
    sent, groups = _floats(update.values, "a list of scores"), update.groups
    require(sent.ndim == 1 and (sent >= 0).all(), "sent scores that are not a list of distances")
    require(len(sent) <= images, "sent more held-out scores than it claimed images")
    require(
        groups is None or (groups.shape == sent.shape and groups.dtype.kind in "iu"),
        "sent groups that are not a whole number for each score",
    )
    share = update.suspect_share
    require(isinstance(share, float) and 0 <= share < 1, "sent a share of suspects that is not from 0 to 1")
    return GoodScores.of(sent, groups, share)
