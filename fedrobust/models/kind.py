"""The short way to write a method that needs only sums over good images. docs/extending.md builds one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrobust.models.base import Arrays, Model, Shape


@dataclass(frozen=True)
class Step:
    """One round, in which each site sends a sum over its images.

    Under privacy the round takes `share` of the budget, and each image's array is clipped to the length `bound`.
    A kind's shares add up to at most 1, and each is at least 0.009.
    """

    name: str
    share: float = 1.0
    bound: float = 1.0


class Kind(ABC):
    """How a model is learned from sums over images. Sites clip, add and noise them; the coordinator defends them.

    The constructor takes the patches' shape `(h, w, d)`. Any further parameter is filled in if it is named `seed` or
    `rounds`, and otherwise comes from `model.params`.
    """

    steps: Sequence[Step]

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    @abstractmethod
    def contribute(self, step: Step, model: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """What one good image adds to the step's sum: an array of one shape for all images.

        `model` is the last step's, or None. `patches` is `[h, w, d]`, and `watched` `[h, w]` is false where an
        ignore mask covers them. Privacy needs the result to depend on nothing else, and no image to make it raise.
        """

    @abstractmethod
    def fit(self, step: Step, model: Any, total: Any, noise_std: float) -> Model:
        """The next model, from the sum over all sites' images. Each of its values has noise of `noise_std`."""

    @staticmethod
    @abstractmethod
    def load(arrays: Arrays) -> Model:
        """The model that dumped these arrays."""
