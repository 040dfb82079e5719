"""Image-level metrics, and the whole of metrics.json from arrays."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fedrobust.core.errors import require
from fedrobust.data.truth import GOOD, Defect, GroundTruth, solid
from fedrobust.evaluation.pimo import MOST_GOOD_IMAGES
from fedrobust.evaluation.spro import MAX_FPRS, PixelScores

_FALSE_ALARM_RATES = (0.01, 0.05, 0.1)


def auroc(good: ArrayLike, defective: ArrayLike) -> float | None:
    """The share of (good, defective) pairs in the right order, ties counting half; None if there are none."""
    good = np.sort(good)
    defective = np.asarray(defective)
    if not good.size or not defective.size:
        return None
    wins = np.searchsorted(good, defective, "left").sum() + np.searchsorted(good, defective, "right").sum()
    return float(wins / (2 * good.size * defective.size))


def escapes_at(good: ArrayLike, defective: ArrayLike, false_alarm_rate: float) -> float | None:
    """The share of defects that pass at the lowest threshold which rejects no more than that share of `good`."""
    good = np.sort(good)
    defective = np.asarray(defective)
    if not good.size or not defective.size:
        return None
    return float(np.mean(defective <= good[-1 - min(int(round(false_alarm_rate * good.size, 9)), good.size - 1)]))


def precision_figures(good: ArrayLike, defective: ArrayLike) -> dict[str, float | None]:
    """F1-max and average precision, over each threshold that a defect's score gives."""
    good = np.sort(good)
    defective = np.sort(defective)
    if not good.size or not defective.size:
        return {"f1_max": None, "average_precision": None}
    caught, alarms = (len(scores) - np.searchsorted(scores, defective) for scores in (defective, good))
    f1 = 2 * caught / (caught + alarms + defective.size)
    precision = caught / (caught + alarms)
    return {"f1_max": float(f1.max()), "average_precision": float(precision.mean())}


def evaluate_stream(
    entries: Iterable[tuple[np.ndarray, str, GroundTruth | None]], most_good_images: int = MOST_GOOD_IMAGES
) -> dict[str, Any]:
    """The metrics of (map, folder, ground truth) entries."""
    pixels = PixelScores(most_good_images=most_good_images)
    peaks: dict[str, list[float]] = defaultdict(list)
    for scores, folder, truth in entries:
        peaks[folder].append(float(scores.max()))
        if folder == GOOD:
            pixels.add(scores, folder, None)
        elif truth and truth.defects:
            pixels.add(scores, folder, truth)
    found = pixels.finish()
    good = peaks.pop(GOOD, [])
    defective = [peak for folder in peaks.values() for peak in folder]
    by_folder: dict[str, Any] = {name: auroc(good, folder) for name, folder in peaks.items() if good}
    if by_folder:
        by_folder["mean"] = float(np.mean(list(by_folder.values())))
    undefined = dict.fromkeys(map(str, MAX_FPRS))
    return {
        "classification": {
            "auc_roc": by_folder,
            "image_auroc": auroc(good, defective),
            "escapes_at_false_alarm_rate": {
                str(rate): escapes_at(good, defective, rate) for rate in _FALSE_ALARM_RATES
            },
            **precision_figures(good, defective),
        },
        "localization": {
            "auc_spro": found.overall.areas(),
            "per_defect_type": {
                name: found.by_folder[name].areas() if name in found.by_folder else undefined for name in peaks
            },
            "aupimo": found.aupimo,
            "curve": found.overall.points(),
        },
        "format_version": 1,
        "num_defects": len(defective),
        "num_images": len(defective) + len(good),
    }


def _truth(mask: ArrayLike | None, saturation: Sequence[int] | None) -> GroundTruth | None:
    if mask is None:
        return None
    mask = np.asarray(mask)
    if mask.ndim == 2 and saturation is None:
        return GroundTruth.of_regions(solid(mask))
    require(mask.ndim == 3, "a mask is [height, width], or with saturation areas [defects, height, width]")
    channels = [solid(channel) for channel in mask]
    areas = [int(channel.sum()) for channel in channels]
    saturation = areas if saturation is None else saturation
    require(
        len(saturation) == len(areas) and all(1 <= s <= a for s, a in zip(saturation, areas, strict=True)),
        "each defect needs at least one pixel, and a saturation area between 1 and its area",
    )
    return GroundTruth(mask.shape[1:], [Defect.of(c, s) for c, s in zip(channels, saturation, strict=True)])


def evaluate_maps(
    maps: Iterable[ArrayLike],
    masks: Iterable[ArrayLike | None],
    folders: Sequence[str] | None = None,
    saturation_areas: Sequence[Sequence[int] | None] | None = None,
) -> dict[str, Any]:
    """The content of metrics.json. `maps` and `masks` are read once, so generators keep memory low.

    Args:
        maps: A `[height, width]` anomaly map for each test image, all on one scale.
        masks: For each image None (good), a `[height, width]` mask whose 8-connected regions are the
            defects, or a `[defects, height, width]` stack with one channel for each defect.
        folders: Each image's kind of defect, or "good". By default "defective" or "good", by its mask.
        saturation_areas: For each stack, the pixels at which each defect counts as fully found.
            By default its whole area.
    """

    def entries() -> Iterable[tuple[np.ndarray, str, GroundTruth | None]]:
        for i, (values, mask) in enumerate(zip(maps, masks, strict=True)):
            for name, given in (("folders", folders), ("saturation_areas", saturation_areas)):
                require(given is None or i < len(given), f"there are more maps than {name}")
            scores = np.asarray(values)
            require(scores.ndim == 2 and np.isfinite(scores).all(), f"map {i} must be 2-D and finite")
            truth = _truth(mask, None if saturation_areas is None else saturation_areas[i])
            require(not truth or truth.shape == scores.shape, f"map {i} and its mask differ in size")
            marked = truth is not None and bool(truth.defects)
            folder = folders[i] if folders is not None else "defective" if marked else GOOD
            require(folder != GOOD or not marked, f"image {i} is called good, but its mask shows a defect")
            yield scores, folder, truth

    return evaluate_stream(entries(), len(maps) if isinstance(maps, Sized) else MOST_GOOD_IMAGES)
