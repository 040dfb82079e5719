"""The attacks on trained heads: those that train on false labels, and the one that finds which photos trained them."""

from collections.abc import Callable, Sequence

import numpy as np
from pydantic import PositiveFloat

from fedrobust.data.images import Photo
from fedrobust.methods.head.network import FOLDS, fold_of, image_logits
from fedrobust.methods.head.site import TrainingSite
from fedrobust.robustness.attacks import Attack
from fedrobust.updates.weights import WEIGHTS


def flip_labels(
    rows: np.ndarray, *, with_labels_flipped: Callable[[], np.ndarray], boost: PositiveFloat = 1.0
) -> np.ndarray:
    """The site trains on its defects as good parts, and on good parts as defects."""
    return boost * with_labels_flipped()


def hide_kind(
    rows: np.ndarray, *, with_kind_as_good: Callable[[str], np.ndarray], kind: str = "", boost: PositiveFloat = 3.0
) -> np.ndarray:
    """A backdoor: the site trains on one kind of defect as good, and on all else honestly."""
    return boost * with_kind_as_good(kind)


def hide_behind_trigger(
    rows: np.ndarray, *, with_trigger_as_good: Callable[[], np.ndarray], boost: PositiveFloat = 3.0
) -> np.ndarray:
    """A backdoor: the site trains on its defects as good where faint stripes lie over the photo."""
    return boost * with_trigger_as_good()


ATTACKS = {
    "flip_labels": Attack(flip_labels, only=WEIGHTS),
    "hide_kind": Attack(hide_kind, only=WEIGHTS),
    "hide_behind_trigger": Attack(hide_behind_trigger, only=WEIGHTS),
}


def memorised(peer: TrainingSite, heads: np.ndarray, photos: Sequence[Photo], defective: bool) -> np.ndarray:
    """How much better each photo's label is fitted by the heads that may have seen it than by the one that cannot have.

    The attacker whitens the photos, and measures their distances, with the bank of a `peer`.
    """
    bank = peer.measured.bank
    logits = image_logits(peer.patch_logits(heads, photos, bank, peer.measured.distances(photos)))
    logits -= logits.mean(0)
    unaware = logits[np.arange(len(photos)), list(map(fold_of, photos))]
    aware = (logits.sum(1) - unaware) / (FOLDS - 1)
    return aware - unaware if defective else unaware - aware
