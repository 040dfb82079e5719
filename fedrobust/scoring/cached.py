"""Scores a run's photos with many models in one pass, and keeps the patch scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from fedrobust.core.errors import require
from fedrobust.core.progress import silently, stage
from fedrobust.data.images import Photo
from fedrobust.features.store import FeatureStore
from fedrobust.models.base import Model
from fedrobust.scoring.prediction import Prediction

_MODELS_AT_ONCE = 32


@dataclass(frozen=True)
class Scoring:
    """`keep` stores the photos' features, for work that will score them again."""

    store: FeatureStore
    keep: bool = False

    def _key(self, part: Model, photos: Sequence[Photo]) -> str:
        return self.store.key("grids", part.key, [photo.key for photo in photos])

    def prepare(self, title: str, requests: Iterable[tuple[Model, Sequence[Photo]]]) -> None:
        """Work out the patch scores that are not cached yet, embedding each list of photos once."""
        wanted: dict[tuple[Photo, ...], dict[str, Model]] = {}
        for model, photos in requests:
            for part in model.parts:
                key = self._key(part, photos)
                if photos and not self.store.cache.path(key).exists():
                    wanted.setdefault(tuple(photos), {})[key] = part
        passes = [
            (photos, list(parts.items())[at : at + _MODELS_AT_ONCE], self.keep or len(parts) > _MODELS_AT_ONCE)
            for photos, parts in wanted.items()
            for at in range(0, len(parts), _MODELS_AT_ONCE)
        ]
        if not passes:
            return
        with stage(title, sum(len(photos) for photos, _, _ in passes)) as advance:
            for photos, group, keep in passes:
                scorers = [part.scorer(self.store.search) for _, part in group]
                all_steps = [part.speck_steps for _, part in group]
                found = []
                for photo, patches in zip(photos, self.store.features(photos, (), keep), strict=True):
                    features = {steps: self.store.with_contrasts(patches, photo, steps) for steps in set(all_steps)}
                    found.append([score(features[steps]) for score, steps in zip(scorers, all_steps, strict=True)])
                    advance(1)
                for (key, _), scores in zip(group, zip(*found, strict=True), strict=True):
                    # A certificate's upper bound can be infinite.
                    require(np.min(scores) > -np.inf, "a model gave a score that is NaN or infinite")
                    self.store.cache.put(key, np.array(scores, np.float32))

    def grids(self, model: Model, photos: Sequence[Photo]) -> np.ndarray:
        """`[photos, h, w]` patch scores."""
        if not photos:
            return np.empty((0, *self.store.shape[:2]), np.float32)
        with silently():
            self.prepare("", [(model, photos)])
        found = [grids for part in model.parts if (grids := self.store.cache.get(self._key(part, photos))) is not None]
        # `get` removes a damaged file, which the second try then makes again.
        return model.from_parts(found) if len(found) == len(model.parts) else self.grids(model, photos)

    def prediction(self, model: Model, grid: np.ndarray, photo: Photo) -> Prediction:
        return Prediction.of(model, grid, self.store.spec.size, photo.size, photo.ignore, photo.pose)

    def image_scores(self, model: Model, photos: Sequence[Photo]) -> np.ndarray:
        pairs = zip(self.grids(model, photos), photos, strict=True)
        return np.array([self.prediction(model, grid, photo).score for grid, photo in pairs], float)

    def unaware_scores(self, model: Model, photos: Sequence[Photo]) -> np.ndarray:
        """The scores of photos that the model may have trained on, each by as much of it as has not."""
        parts = [self.grids(part, photos) for part in model.parts]
        scores = []
        for position, photo in enumerate(photos):
            (grid,) = model.unaware_of(photo).from_parts([part[position, None] for part in parts])
            scores.append(self.prediction(model, grid, photo).score)
        return np.array(scores, float)
