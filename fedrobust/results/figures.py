"""From patch scores to the figures of one model on one test set."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.progress import check_cancelled
from fedrobust.data.layout import Sample
from fedrobust.evaluation.influence import Influence
from fedrobust.evaluation.metrics import auroc, escapes_at, precision_figures
from fedrobust.evaluation.spro import MAX_FPRS, PixelScores
from fedrobust.models.base import Model
from fedrobust.models.false_alarms import FalseAlarms
from fedrobust.scoring.cached import Scoring
from fedrobust.scoring.prediction import Prediction

Figures = dict[str, Any]


def figures_of(predictions: Iterable[Prediction], test: Sequence[Sample], extra_limit: float) -> Figures:
    """All that needs no threshold. A figure that the test set cannot give is None."""
    pixels = PixelScores(sorted({*MAX_FPRS, extra_limit}), True, len(test))
    influence = Influence()
    peaks = list[float]()
    has_masks = any(sample.truth for sample in test)
    for prediction, sample in zip(predictions, test, strict=True):
        check_cancelled()
        if has_masks and (sample.truth or not sample.defective):
            pixels.add(prediction.anomaly_map, sample.folder, sample.truth)
            influence.add(len(peaks), prediction.anomaly_map, sample.truth)
        peaks.append(prediction.score)
    found = pixels.finish()
    defective = np.array([sample.defective for sample in test], bool)
    by_label = np.array(peaks)[~defective], np.array(peaks)[defective]
    return {
        "image_auroc": auroc(*by_label),
        **precision_figures(*by_label),
        "aupimo": found.aupimo,
        "pixel_auroc": found.pixel_auroc,
        "auc_spro": found.overall.areas(),
        "per_defect_type": {name: curve.areas() for name, curve in found.by_folder.items()},
        "auc_spro_by_kind": {name: curve.areas() for name, curve in found.by_kind.items()},
        "image_scores": peaks,
        "influence": influence.finish(len(test), MAX_FPRS),
        "curve": (found.overall.points() or {}).get("spro"),
    }


def measure(scoring: Scoring, model: Model, test: Sequence[Sample], extra_limit: float, grids: np.ndarray) -> Figures:
    """The `figures_of` a model's patch scores, which are kept in the cache."""
    require(np.isfinite(grids).all(), "the model gave a score that is NaN or infinite")

    def compute() -> np.ndarray:
        predictions = (scoring.prediction(model, grid, sample.photo) for grid, sample in zip(grids, test, strict=True))
        return np.frombuffer(json.dumps(figures_of(predictions, test, extra_limit)).encode(), np.uint8)

    labels = [(s.photo.size, s.photo.framing, s.photo.pose, s.folder, s.truth and s.truth.key) for s in test]
    key = scoring.store.key("figures", model.scores_images, grids, labels, extra_limit)
    return json.loads(scoring.store.cache.fetch(key, compute).tobytes())


def without_scores(figures: Figures) -> Figures:
    """The figures that a summary keeps."""
    return {key: value for key, value in figures.items() if key not in ("image_scores", "influence", "curve")}


def error_rates(scores: np.ndarray, test: Sequence[Sample], threshold: float | None, asked: float) -> Figures:
    """The share of good images rejected, and of defective images passed: at the threshold, and at the rate `asked`."""
    defective = np.array([sample.defective for sample in test], bool)
    rejected = np.asarray(scores) > (threshold or 0)
    known = threshold is not None
    kinds = np.array([sample.folder for sample in test], str)
    by_kind = {str(kind): float((~rejected[kinds == kind]).mean()) for kind in np.unique(kinds[defective])}
    return {
        "false_alarm_rate": float(rejected[~defective].mean()) if known and not defective.all() else None,
        "escape_rate": float((~rejected[defective]).mean()) if known and defective.any() else None,
        "escape_rate_by_kind": by_kind if known else {},
        "escapes_at_false_alarm_rate": escapes_at(np.asarray(scores)[~defective], np.asarray(scores)[defective], asked),
        "threshold": threshold,
    }


def stated_rates(stated: FalseAlarms | None) -> Figures:
    return {
        "expected_false_alarm_rate": stated and stated.expected,
        "false_alarm_limit": stated and stated.upper_limit,
    }


def mean_of(values: Sequence[Any]) -> Any:
    """The mean of numbers, or key by key of dicts of them, leaving out those that are None."""
    known = [value for value in values if value is not None]
    if known and isinstance(known[0], dict):
        keys = dict.fromkeys(key for entry in known for key in entry)
        return {key: mean_of([entry.get(key) for entry in known]) for key in keys}
    if not known:
        return None
    return known[0] if len(set(known)) == 1 else float(np.mean(known))
