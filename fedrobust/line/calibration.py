"""Adapting a finished model to its line, with good images that were taken there."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedrobust.bank.build import build_bank
from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_BANK_ROWS
from fedrobust.core.progress import log, stage
from fedrobust.data.images import Photo
from fedrobust.detector.detector import Detector
from fedrobust.detector.reference import LEAST_IMAGES, Reference
from fedrobust.detector.scoring import Scoring
from fedrobust.features.store import FeatureStore
from fedrobust.models.bank_with_lessons import BankWithLessons
from fedrobust.models.base import LESSONS
from fedrobust.models.kinds import find_kind

_LEAST_SHARE = 0.1
_LEAST_ADDED = 256  # or a single new image would not be covered well enough to pass


def _rows_to_add(before: np.ndarray, model: Detector, images: int, patches: int) -> int:
    each = max(_LEAST_SHARE * patches, len(before) / max(1, len(model.trained_on)))  # as fine as the rest
    count = max(_LEAST_ADDED, math.ceil(each * images))
    require(len(before) + count <= MAX_BANK_ROWS, f"the model's own bank would pass {MAX_BANK_ROWS:,} rows")
    return count


def with_good_images(model: Detector, store: FeatureStore, photos: Sequence[Photo]) -> Detector:
    """The model whose own bank also covers these images. The shared bank is left as it is."""
    shared, means = model.shared, {}
    sharp = shared.bank if isinstance(shared, BankWithLessons) else None
    require(
        sharp or find_kind(model.kind).has_own_bank,
        f"this {model.kind} model cannot keep an own bank to add good images to"
        + "; use a site's, in sites/<name>" * (model.kind == LESSONS),
    )

    def rows(i: int) -> np.ndarray:
        (patches,) = store.watched([photos[i]])
        means[i] = patches.mean(0)
        return patches - means[i] if sharp else shared.transform(patches).astype(np.float32)

    def searched(found: np.ndarray) -> np.ndarray:
        return found @ sharp.matrix if sharp else found

    before = sharp.rows if sharp else model.own.dump()["bank"] if model.own else rows(0)[:0]
    count, images = _rows_to_add(before, model, len(photos), len(rows(0))), map(rows, range(len(photos)))
    with stage("adding images", count) as advance:
        added = build_bank(map(searched, images), rows, count, 0, start=searched(before), advance=advance)
    after, known = np.concatenate([before, added]), [*model.trained_on, *(photo.sha256 for photo in photos)]
    model = model.holding_site_data(trained_on=known, reference=model.reference and model.reference.unscored())
    if sharp and isinstance(shared, BankWithLessons):
        bank = replace(sharp, rows=after, means=np.vstack([sharp.means, *means.values()]))
        return replace(model, shared=replace(shared, bank=bank))
    return replace(model, own=shared.own_bank(after))


def with_reference(model: Detector, scoring: Scoring, good: Sequence[Photo], unseen: Sequence[Photo]) -> Detector:
    """The line's pictures as they are now become what drift is measured against. `unseen` are not in the bank."""
    if len(good) < LEAST_IMAGES:
        log.warning("the reference for drift is left as it is: a new one takes %d good images", LEAST_IMAGES)
        return model
    new = Reference.of(good).scored(scoring, model.model, unseen)
    log.info("drift is now measured against %d of these images", len(new.pictures))
    # One stray image must not end the check of the frames' size.
    sizes = model.reference.sizes if model.reference and not new.size else new.sizes
    return model.holding_site_data(reference=replace(new, sizes=sizes))
