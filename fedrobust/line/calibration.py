"""Adapting a finished model to its line, with good images that were taken there."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_BANK_ROWS
from fedrobust.core.progress import log, stage
from fedrobust.data.ignore import watched_patches
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.models.kinds import find_kind
from fedrobust.models.threshold import calibrate

_LEAST_SHARE = 0.1
_LEAST_ADDED = 256  # or a single new image would not be covered well enough to pass


def _unseen(model: Detector, paths: Sequence[Path]) -> list[Photo]:
    """Each picture once, without those in the bank: they score too low to set a threshold by."""
    photos, known = {photo.sha256: photo for photo in map(Photo.checked, paths)}, set(model.trained_on)
    unseen = [photo for sha256, photo in photos.items() if sha256 not in known]
    if len(unseen) < len(paths):
        log.warning(
            "%d of %d images are left out, as copies or as being in the bank", len(paths) - len(unseen), len(paths)
        )
    return unseen


def with_good_images(model: Detector, paths: Sequence[Path]) -> Detector:
    """The model whose own bank also covers these images. The shared bank is left as it is."""
    photos = _unseen(model, paths)
    require(photos, "--add: every one of these images is in the bank already")

    @lru_cache(1)
    def rows(i: int) -> np.ndarray:
        (grid,) = model.patches([photos[i].read()])
        return model.shared.transform(grid[watched_patches(model.ignore, grid.shape)]).astype(np.float32)

    require(find_kind(model.kind).has_own_bank, f"--add: a {model.kind} model cannot keep an own bank")
    before = model.own.dump()["bank"] if model.own else rows(0)[:0]
    each = max(_LEAST_SHARE * len(rows(0)), len(before) / max(1, len(model.trained_on)))  # as fine as the rest
    count = max(_LEAST_ADDED, math.ceil(each * len(photos)))
    require(len(before) + count <= MAX_BANK_ROWS, f"--add: the own bank would pass {MAX_BANK_ROWS:,} rows")
    with stage("adding images", count) as advance:
        added = build_bank(map(rows, range(len(photos))), rows, count, 0, start=before, advance=advance)
    own = model.shared.own_bank(np.concatenate([before, added]))
    return model.holding_site_data(own=own, trained_on=[*model.trained_on, *(photo.sha256 for photo in photos)])


def with_new_threshold(model: Detector, paths: Sequence[Path], false_alarm_rate: float) -> tuple[Detector, int, int]:
    """The model, the number of images that set its threshold, and how many of them the old one rejected."""
    photos, scores = _unseen(model, paths), []
    require(
        photos, "every one of these images is in the bank; a threshold needs good images that the model has not seen"
    )
    with stage("scoring images", len(photos)) as advance:
        for photo in photos:
            scores.append(model.predict(photo.path).score)
            advance(1)
    found = model.holding_site_data().with_threshold(calibrate([np.array(scores)], false_alarm_rate))
    return found, len(photos), sum(model.threshold is not None and score > model.threshold for score in scores)
