"""Adapting a finished model to its line, with good images that were taken there."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.bank.memory import NO_SITE
from fedrobust.data.ignore import watched_patches
from fedrobust.data.images import Photo
from fedrobust.detector import SITE_DATA, Detector
from fedrobust.errors import require
from fedrobust.limits import MAX_BANK_ROWS
from fedrobust.progress import log, stage
from fedrobust.threshold import calibrate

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


def _above_threshold(model: Detector, scores: np.ndarray) -> int:
    return 0 if model.threshold is None else int((scores > model.threshold).sum())


def with_good_images(model: Detector, paths: Sequence[Path]) -> Detector:
    """The model whose own bank also covers these images. The shared bank is left as it is."""
    photos = _unseen(model, paths)
    require(photos, "--add: every one of these images is in the bank already")

    def rows(i: int) -> np.ndarray:
        (grid,) = model.patches([photos[i].read()])
        watched = np.ones(grid.shape[:2], bool) if model.ignore is None else watched_patches(model.ignore, grid.shape)
        return model.bank.transform(grid[watched]).astype(np.float32)

    before = model.own.rows if model.own else model.bank.rows[:0]
    each = max(_LEAST_SHARE * len(rows(0)), len(before) / max(1, len(model.trained_on)))  # as fine as the rest
    count = max(_LEAST_ADDED, math.ceil(each * len(photos)))
    require(len(before) + count <= MAX_BANK_ROWS, f"--add: the own bank would pass {MAX_BANK_ROWS:,} rows")
    with stage("adding images", count) as advance:
        added = build_bank(map(rows, range(len(photos))), rows, count, 0, start=before, advance=advance)
    joined = np.concatenate([before, added])
    own = replace(model.bank, rows=joined, sites=np.full(len(joined), NO_SITE), quorum=None, consensus=None)
    notes = list(dict.fromkeys([*model.notes, *[SITE_DATA] * model.bank.private]))
    return replace(model, own=own, trained_on=[*model.trained_on, *(photo.sha256 for photo in photos)], notes=notes)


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
    threshold = calibrate([np.array(scores)], false_alarm_rate)
    notes = dict.fromkeys(filter(None, [*model.notes, SITE_DATA * model.bank.private]))
    found = replace(model, threshold=threshold.value, threshold_note=threshold.note, notes=list(notes))
    return found, len(photos), _above_threshold(model, np.array(scores))
