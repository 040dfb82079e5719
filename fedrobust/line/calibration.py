"""Adapting a finished model to its line, with good images that were taken there."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_BANK_ROWS
from fedrobust.core.progress import log, stage
from fedrobust.data.holdout import cluster_numbers
from fedrobust.data.ignore import blanked, watched_patches
from fedrobust.data.images import Photo
from fedrobust.data.plants import group_of
from fedrobust.data.repeats import sketch, with_repeats
from fedrobust.detector.detector import Detector
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.base import LESSONS
from fedrobust.models.false_alarms import GoodScores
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


def _rows_to_add(before: np.ndarray, model: Detector, images: int, patches: int) -> int:
    each = max(_LEAST_SHARE * patches, len(before) / max(1, len(model.trained_on)))  # as fine as the rest
    count = max(_LEAST_ADDED, math.ceil(each * images))
    require(len(before) + count <= MAX_BANK_ROWS, f"--add: the own bank would pass {MAX_BANK_ROWS:,} rows")
    return count


def with_good_images(model: Detector, paths: Sequence[Path]) -> Detector:
    """The model whose own bank also covers these images. The shared bank is left as it is."""
    photos, shared, means = _unseen(model, paths), model.shared, {}
    require(photos, "--add: every one of these images is in the bank already")
    sharp = shared.bank if isinstance(shared, BankWithLessons) else None
    require(
        sharp or find_kind(model.kind).has_own_bank,
        f"--add: this {model.kind} model cannot keep an own bank"
        + "; use a site's, in sites/<name>" * (model.kind == LESSONS),
    )

    @lru_cache(1)
    def rows(i: int) -> np.ndarray:
        (grid,) = model.patches([photos[i].read()])
        patches = grid[watched_patches(model.ignore, grid.shape)]
        means[i] = patches.mean(0)
        return patches - means[i] if sharp else shared.transform(patches).astype(np.float32)

    def searched(found: np.ndarray) -> np.ndarray:
        return found @ sharp.matrix if sharp else found

    before = sharp.rows if sharp else model.own.dump()["bank"] if model.own else rows(0)[:0]
    count, images = _rows_to_add(before, model, len(photos), len(rows(0))), map(rows, range(len(photos)))
    with stage("adding images", count) as advance:
        added = build_bank(map(searched, images), rows, count, 0, start=searched(before), advance=advance)
    after, known = np.concatenate([before, added]), [*model.trained_on, *(photo.sha256 for photo in photos)]
    if sharp and isinstance(shared, BankWithLessons):
        bank = replace(sharp, rows=after, means=np.vstack([sharp.means, *means.values()]))
        return model.holding_site_data(shared=replace(shared, bank=bank), trained_on=known)
    return model.holding_site_data(own=shared.own_bank(after), trained_on=known)


def with_new_threshold(
    model: Detector, paths: Sequence[Path], false_alarm_rate: float, group_pattern: re.Pattern[str] | None
) -> tuple[Detector, int, int]:
    """The model, the number of images that set its threshold, and how many of them the old one rejected."""
    photos, scores, sketches = _unseen(model, paths), [], {}
    require(
        photos, "every one of these images is in the bank; a threshold needs good images that the model has not seen"
    )
    if group_pattern:
        photos = [replace(p, group=group_of(p.path, Path(p.path.anchor), group_pattern, True)) for p in photos]
    with stage("scoring images", len(photos)) as advance:
        for photo in photos:
            scores.append(model.predict(photo.path).score)
            sketches[photo.path] = sketch(blanked(photo.read(), model.ignore))
            advance(1)
    good = GoodScores(np.array(scores), cluster_numbers(with_repeats(photos, photos, sketches)))
    found = model.holding_site_data().with_threshold(calibrate([good], false_alarm_rate))
    return found, len(photos), sum(model.threshold is not None and score > model.threshold for score in scores)
