"""Scores test images with many banks in one pass, and turns patch scores into figures."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrobust.bank.memory import MemoryBank, OwnMeanPatch
from fedrobust.data.images import Photo
from fedrobust.data.layout import Sample
from fedrobust.evaluation.heatmap import heat_map
from fedrobust.evaluation.influence import Influence
from fedrobust.evaluation.metrics import auroc
from fedrobust.evaluation.spro import MAX_FPRS, PixelScores
from fedrobust.features.store import FeatureStore
from fedrobust.progress import check_cancelled, stage

_BANKS_AT_ONCE = 32
_ROWS_AT_ONCE = 2048

Figures = dict[str, Any]
Scorable = MemoryBank | OwnMeanPatch


@dataclass(frozen=True)
class Scoring:
    """`keep` stores test images' features, for a study that will score them again."""

    store: FeatureStore
    keep: bool = False

    def _key(self, bank: Scorable, photos: Sequence[Photo]) -> str:
        return self.store.key("grids", bank.key, [photo.key for photo in photos])

    def prepare(self, title: str, requests: Iterable[tuple[Scorable, Sequence[Photo]]]) -> None:
        """Work out the patch scores that are not cached yet, embedding each list of photos once."""
        wanted: dict[tuple[Photo, ...], dict[str, Scorable]] = {}
        for bank, photos in requests:
            for part in bank.parts:
                if photos and not self.store.cache.path(key := self._key(part, photos)).exists():
                    wanted.setdefault(tuple(photos), {})[key] = part
        passes = [
            (photos, list(banks.items())[at : at + _BANKS_AT_ONCE], self.keep or len(banks) > _BANKS_AT_ONCE)
            for photos, banks in wanted.items()
            for at in range(0, len(banks), _BANKS_AT_ONCE)
        ]
        if not passes:
            return
        height, width, _ = self.store.shape
        step = max(1, _ROWS_AT_ONCE // (height * width))
        with stage(title, sum(len(photos) for photos, _, _ in passes)) as advance:
            for photos, group, keep in passes:
                scorers = [bank.scorer(self.store.search) for _, bank in group]
                grids = np.empty((len(group), len(photos), height * width), np.float32)
                images = self.store.patches(photos, keep)
                for at in range(0, len(photos), step):
                    batch = np.stack([next(images) for _ in photos[at : at + step]])
                    grids[:, at : at + step] = [score(batch) for score in scorers]
                    advance(len(batch))
                for (key, _), scores in zip(group, grids, strict=True):
                    self.store.cache.put(key, scores.reshape(-1, height, width))

    def distances(self, bank: Scorable, photos: Sequence[Photo]) -> np.ndarray:
        """`[parts, photos, h, w]`: each patch's distances to the bank's parts, in ascending order."""
        if not photos:
            return np.empty((len(bank.parts), 0, *self.store.shape[:2]), np.float32)
        self.prepare("scoring", [(bank, photos)])
        found = [self.store.cache.get(self._key(part, photos)) for part in bank.parts]
        if any(grids is None for grids in found):  # a damaged file, which `get` has removed
            return self.distances(bank, photos)
        return np.sort(np.array(found), 0)

    def grids(self, bank: Scorable, photos: Sequence[Photo]) -> np.ndarray:
        return bank.from_parts(self.distances(bank, photos))

    def heat_map(self, grid: np.ndarray, photo: Photo) -> np.ndarray:
        return heat_map(grid, self.store.spec.size, photo.size, photo.ignore)

    def image_scores(self, grids: np.ndarray, photos: Sequence[Photo]) -> np.ndarray:
        return np.array([self.heat_map(g, photo).max() for g, photo in zip(grids, photos, strict=True)], float)

    def figures(self, grids: np.ndarray, test: Sequence[Sample], extra_limit: float) -> Figures:
        """All that needs no threshold. A figure that the test set cannot give is None."""
        limits = sorted({*MAX_FPRS, extra_limit})

        def measure() -> np.ndarray:
            pixels, influence, peaks = PixelScores(limits, pixel_auroc=True), Influence(), list[float]()
            has_masks = any(sample.truth for sample in test)
            for grid, sample in zip(grids, test, strict=True):
                check_cancelled()
                scores = self.heat_map(grid, sample.photo)
                if has_masks and (sample.truth or not sample.defective):
                    pixels.add(scores, sample.folder, sample.truth)
                    influence.add(len(peaks), scores, sample.truth)
                peaks.append(float(scores.max()))
            found, defective = pixels.finish(), np.array([sample.defective for sample in test], bool)
            figures = {
                "image_auroc": auroc(np.array(peaks)[~defective], np.array(peaks)[defective]),
                "pixel_auroc": found.pixel_auroc,
                "auc_spro": found.overall.areas(),
                "per_defect_type": {name: curve.areas() for name, curve in found.by_folder.items()},
                "image_scores": peaks,
                "influence": influence.finish(len(test), MAX_FPRS),
                "curve": (found.overall.points() or {}).get("spro"),
            }
            return np.frombuffer(json.dumps(figures).encode(), np.uint8)

        labels = [(s.photo.size, s.photo.ignore_file, s.folder, s.truth and s.truth.key) for s in test]
        return json.loads(self.store.cache.fetch(self.store.key("measured", grids, labels, limits), measure).tobytes())


def error_rates(scores: np.ndarray, test: Sequence[Sample], threshold: float | None) -> Figures:
    """The share of good images rejected, and of defective images passed."""
    defective = np.array([sample.defective for sample in test], bool)
    rejected = np.asarray(scores) > (threshold or 0)
    known = threshold is not None
    return {
        "false_alarm_rate": float(rejected[~defective].mean()) if known and not defective.all() else None,
        "escape_rate": float((~rejected[defective]).mean()) if known and defective.any() else None,
        "threshold": threshold,
    }
