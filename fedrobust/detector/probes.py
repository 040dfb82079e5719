"""Gives a finished model its scores of the probe images, and refuses a threshold that decides nothing."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedrobust.core.errors import require
from fedrobust.detector.detector import Detector
from fedrobust.features.probes import score_probes
from fedrobust.features.store import FeatureStore

_LEAST_GOOD_SCORES = 5


def with_probes(model: Detector, store: FeatureStore) -> Detector:
    """The model with the scores that this machine gives it. Any change to its arrays needs them anew."""
    if model.threshold is None:
        return replace(model, probe_scores=[])
    return replace(
        model, probe_scores=score_probes(model.model.scorer(store.search), store.probes(), model.model.speck_steps)
    )


def check_decides(model: Detector, setting: object, good_scores: np.ndarray, defects: Iterable[float] = ()) -> None:
    """Refuse a threshold under which every image would pass, or none. `defects` are defective samples' scores."""
    threshold = model.threshold
    if threshold is None:
        return
    require(
        threshold < max(*model.probe_scores, *defects),
        f"{setting}: a threshold of {threshold:.4g} would pass anything, even coloured squares in place of a part, "
        f"which score {max(model.probe_scores):.4g}",
    )
    rejects_all = len(good_scores) >= _LEAST_GOOD_SCORES and good_scores.min() > threshold
    require(
        threshold > 0 and not rejects_all,
        f"{setting}: a threshold of {threshold:.4g} would reject every good part",
    )
