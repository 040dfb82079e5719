"""Runs a `Kind`, which knows only sums over good images, as a method."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from fedrobust.core import plugins
from fedrobust.core.errors import require
from fedrobust.methods.base import Method
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Model, Shape
from fedrobust.models.kind import Kind, Step
from fedrobust.updates import PerImageVectors, Sums


@dataclass(frozen=True)
class KindInputs:
    """What a kind's constructor may ask for by naming a parameter after it."""

    seed: int
    rounds: int


class KindMethod(Method):
    """The method of one kind. A kind names its steps only once it knows the patches' shape."""

    kind_class: ClassVar[type[Kind]]

    def __init__(self, settings: Settings, params: Mapping[str, Any]) -> None:
        super().__init__(settings)
        self._params = params
        self.rounds = [PerImageVectors("sums")]  # all that can be said until `for_patches`

    def for_patches(self, shape: Shape) -> Self:
        method = super().for_patches(shape)
        inputs = KindInputs(self.settings.seed, self.settings.rounds)
        method._kind = plugins.call(self.kind_class, shape, inputs, self._params)
        steps = getattr(method._kind, "steps", ())
        are_steps = all(isinstance(step, Step) for step in steps)
        method.rounds = [PerImageVectors(step.name, step.share, step.bound) for step in steps] if are_steps else []
        return method

    _kind: Kind

    def contribute(self, round: PerImageVectors, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        return self._kind.contribute(_step(round), shared, patches, watched)

    def aggregate(self, round: PerImageVectors, shared: Any, combined: Sums) -> Model:
        model = self._kind.fit(_step(round), shared, combined.total, combined.noise_std)
        require(isinstance(model, Model), f"{self.kind_class.__name__}.fit must return a fedrobust.models.Model")
        return model


def _step(round: PerImageVectors) -> Step:
    return Step(round.name, round.share, round.bound)


def method_of_kind(kind: type[Kind]) -> type[Method]:
    return type(kind.__name__, (KindMethod,), {"kind_class": kind, "load": staticmethod(kind.load)})
