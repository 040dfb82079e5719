"""Adapting a finished model to its line, with good images that were taken there."""

import math
from collections import Counter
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
from fedrobust.models.base import LESSONS, Model
from fedrobust.models.kinds import find_kind
from fedrobust.models.nearest_site import NearestSite
from fedrobust.models.own_bank import WithOwnBank

_LEAST_SHARE = 0.1
_LEAST_ADDED = 256  # or a single new image would not be covered well enough to pass


def _grown(model: Model, store: FeatureStore, photos: Sequence[Photo], known: int) -> Model:
    """The model whose own bank, of `known` images so far, also covers these. A shared bank is left as it is."""
    if isinstance(model, NearestSite):
        return replace(model, models=[_grown(each, store, photos, known // len(model.models)) for each in model.models])
    shared, own = (model.shared, model.own) if isinstance(model, WithOwnBank) else (model, None)
    sharp, means = shared.bank if isinstance(shared, BankWithLessons) else None, {}

    def rows(i: int) -> np.ndarray:
        (patches,) = store.watched([photos[i]])
        means[i] = patches.mean(0)
        return patches - means[i] if sharp else shared.transform(patches).astype(np.float32)

    def searched(found: np.ndarray) -> np.ndarray:
        return found @ sharp.matrix if sharp else found

    before = sharp.rows if sharp else own.dump()["bank"] if own else rows(0)[:0]
    each = max(_LEAST_SHARE * len(rows(0)), len(before) / max(1, known))  # as fine as the rest
    count = max(_LEAST_ADDED, math.ceil(each * len(photos)))
    require(len(before) + count <= MAX_BANK_ROWS, f"the model's own bank would pass {MAX_BANK_ROWS:,} rows")
    images = map(rows, range(len(photos)))
    with stage("adding images", count) as advance:
        added = build_bank(map(searched, images), rows, count, 0, start=searched(before), advance=advance)
    after = np.concatenate([before, added])
    if sharp and isinstance(shared, BankWithLessons):
        return replace(shared, bank=replace(sharp, rows=after, means=np.vstack([sharp.means, *means.values()])))
    return WithOwnBank(shared, shared.own_bank(after))


def with_good_images(model: Detector, store: FeatureStore, photos: Sequence[Photo]) -> Detector:
    """The model that has learned that these images are good too."""
    require(
        model.model.scores_images or find_kind(model.kind).has_own_bank,
        f"this {model.kind} model cannot keep an own bank to add good images to"
        + "; use a site's, in sites/<name>" * (model.kind == LESSONS),
    )
    grown = _grown(model.model, store, photos, len(model.trained_on))
    shared, own = (grown.shared, grown.own) if isinstance(grown, WithOwnBank) else (grown, None)
    reference = model.reference
    if reference:
        sizes = np.unique([*reference.sizes, *(photo.size for photo in photos)], axis=0)
        reference = replace(reference.unscored(), sizes=sizes)
    return model.holding_site_data(shared=shared, own=own, reference=reference, probe_scores=[]).having_learned(photos)


def with_reference(model: Detector, scoring: Scoring, good: Sequence[Photo], unseen: Sequence[Photo]) -> Detector:
    """The line's pictures as they are now become what drift is measured against. `unseen` are not in the bank."""
    if len(good) < LEAST_IMAGES:
        log.warning("the reference for drift is left as it is: a new one takes %d good images", LEAST_IMAGES)
        return model
    new = Reference.of(good).scored(scoring, model.model, unseen)
    log.info("drift is now measured against %d of these images", len(new.pictures))
    # One stray image must not make its size one of the line's.
    counts = Counter(photo.size for photo in good)
    usual = [size for size, count in counts.items() if count > 1 or not model.misfit(size)]
    sizes = np.array(sorted(usual)) if sum(counts[size] for size in usual) > len(good) / 2 else new.sizes
    return model.holding_site_data(reference=replace(new, sizes=sizes))
