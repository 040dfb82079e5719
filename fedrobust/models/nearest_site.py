"""The models of a run's sites as one model, for images whose site is not known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require
from fedrobust.data.specks import Steps
from fedrobust.models.base import Arrays, Judge, Judgement, Model, Scorer
from fedrobust.models.growth import NewImages

if TYPE_CHECKING:
    from torch import nn

CENTRES = "site_centres"


@dataclass(frozen=True, eq=False)
class NearestSite(Model):
    """An image is scored by the model of the site whose good images it is most like as a whole.

    Attributes:
        centres: `[sites, d]`: each site's mean patch.
        scales: Each site's scores are multiplied by its own, which brings all thresholds to one value.
    """

    models: Sequence[Model]
    centres: np.ndarray
    scales: np.ndarray

    def __post_init__(self) -> None:
        count = len(self.models)
        require(
            count
            and self.centres.ndim == 2
            and self.centres.shape[:1] == self.scales.shape == (count,)
            and np.isfinite(self.centres).all()
            and ((self.scales > 0) & np.isfinite(self.scales)).all(),
            "each of its sites needs a finite centre, and a scale above 0",
        )

    @property
    def scores_images(self) -> bool:  # type: ignore[override]
        return self.models[0].scores_images

    @property
    def speck_steps(self) -> Steps:
        return tuple(sorted({step for model in self.models for step in model.speck_steps}))

    @property
    def bank_rows(self) -> int:
        return sum(model.bank_rows for model in self.models)

    def dump(self) -> Arrays:
        arrays = {CENTRES: self.centres, "site_scales": self.scales}
        for at, model in enumerate(self.models):
            arrays |= {f"site{at}_{name}": array for name, array in model.dump().items()}
        return arrays

    @classmethod
    def load(cls, arrays: Arrays, load_one: Callable[[Arrays], Model]) -> Self:
        models = []
        for at in range(len(arrays[CENTRES])):
            prefix = f"site{at}_"
            models.append(load_one({n.removeprefix(prefix): a for n, a in arrays.items() if n.startswith(prefix)}))
        return cls(models, arrays[CENTRES], arrays["site_scales"])

    def with_good_images(self, images: NewImages) -> Self:
        images = replace(images, known=images.known // len(self.models))
        return replace(self, models=[model.with_good_images(images) for model in self.models])

    def scorer(self, search: Search) -> Scorer:
        judge = self.judge(search)
        return lambda patches: judge(patches).grid

    def judge(self, search: Search) -> Judge:
        judge_of = cache(lambda at: self.models[at].judge(search))

        def by_the_nearest(features: np.ndarray) -> Judgement:
            mean_patch = features[..., : self.centres.shape[1]].mean((0, 1))
            nearest = int(np.linalg.norm(self.centres - mean_patch, axis=1).argmin())
            judgement = judge_of(nearest)(self.features_for(self.models[nearest], features))
            return judgement._replace(grid=judgement.grid * np.float32(self.scales[nearest]))

        return by_the_nearest

    def module(self) -> "nn.Module":
        from fedrobust.models.modules import OfNearestSite

        inputs = [partial(self.features_for, model) for model in self.models]
        return OfNearestSite([model.module() for model in self.models], inputs, self.centres, self.scales)
