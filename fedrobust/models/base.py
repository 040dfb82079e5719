"""What every kind of model provides. docs/extending.md builds one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest, file_digest
from fedrobust.core.precision import full_precision

if TYPE_CHECKING:
    from torch import nn

ROWS, SCORES, LESSONS = "rows", "scores", "lessons"
NO_SITE = -1

Shape = tuple[int, int, int]  # of one image's patches: grid height, grid width, features
Arrays = dict[str, np.ndarray]
Scorer = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Step:
    """One round, in which each site sends a sum over its images.

    Under privacy the round takes `share` of the budget, and each image's array is clipped to the length `bound`.
    A kind's shares add up to at most 1, and each is at least 0.009.
    """

    name: str
    share: float = 1.0
    bound: float = 1.0


class Model(ABC):
    """Gives each patch a score of 0 or more, higher where it is less normal. It never changes once it is made."""

    scores_images: ClassVar[bool] = False  # its highest patch score is the image's, which smoothing must not lower

    @abstractmethod
    def dump(self) -> Arrays:
        """All that `Kind.load` needs, as arrays of numbers. They are what is sent to the sites, and saved.

        A private site refuses values over a million.
        """

    @abstractmethod
    def module(self) -> "nn.Module":
        """From patches `[n, h, w, d]` to scores `[n, h, w]`. It is exported to ONNX, and audits take its gradient."""

    def scorer(self, search: Search) -> Scorer:
        """A function from one image's patches `[h, w, d]` to scores `[h, w]`. By default it runs `module`."""
        import torch

        module = self.module().to(search.device).eval()

        @full_precision(search.device)
        def score(patches: np.ndarray) -> np.ndarray:
            return np.asarray(module(torch.tensor(patches[None], device=search.device))[0].numpy(force=True))

        return score

    @cached_property
    def key(self) -> str:
        """Equal for models that give equal scores."""
        source = file_digest(Path(inspect.getfile(type(self))))  # a study's cache outlives an edit of it
        return digest(type(self), source, *(part for item in sorted(self.dump().items()) for part in item))

    @property
    def bank_rows(self) -> int:
        return len(self.dump().get("bank", ()))

    @property
    def parts(self) -> Sequence["Model"]:
        """The models whose scores are worth keeping apart, since other models of the same sites share them."""
        return [self]

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        return scores[0]

    def transform(self, patches: np.ndarray) -> np.ndarray:
        """Patches in the space in which this model's scores are distances."""
        return patches

    def own_bank(self, rows: np.ndarray, site: int = NO_SITE) -> "Model":
        """Transformed patches as a bank whose distances are on this model's scale."""
        raise FedRobustError("this kind of model scores no distances between patches, so no own bank fits beside it")


class Kind(ABC):
    """How a model is learned from sums over images. Sites clip, add and noise them; the coordinator defends them.

    The constructor takes the patches' shape `(h, w, d)`. Any further parameter is filled in if it is named `seed` or
    `rounds`, and otherwise comes from `model.params`.
    """

    steps: Sequence[Step]
    sends_rows: ClassVar[bool] = False  # a bank, in place of sums
    has_own_bank: ClassVar[bool] = False  # its models implement `own_bank`

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def row_width(self, features: int) -> int:
        return features

    def could_publish(self, model: Model) -> bool:
        """Whether `fit` can give such a model. A private site refuses any other, which might be made to be slow."""
        return True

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


def blank_contribution(kind: Kind, step: Step, model: Model | None, shape: Shape) -> np.ndarray:
    """That of an image of zeros. It depends on no data, and has the shape of the step's sum."""
    with np.errstate(all="ignore"):
        return np.asarray(kind.contribute(step, model, np.zeros(shape, np.float32), np.ones(shape[:2], bool)))


def fitted(kind: Kind, step: Step, model: Model | None, total: Any, noise_std: float) -> Model:
    """`fit`, as it comes back from being sent or saved. Only that is ever used, so it is what is measured."""
    model = kind.fit(step, model, total, noise_std)
    require(isinstance(model, Model), f"{type(kind).__name__}.fit must return a fedrobust.models.Model")
    return kind.load(model.dump())


def check_scores(model: Model, shape: Shape, search: Search) -> None:
    """On an image of zeros, so that the outcome depends on no data."""
    try:
        found = np.shape(model.scorer(search)(np.zeros(shape, np.float32)))
    except Exception as error:  # it may be another package's code
        raise FedRobustError(f"the model cannot score float32 patches of shape {list(shape)}: {error}") from error
    require(found == shape[:2], f"the model must give one score for each patch, {list(shape[:2])}, not {list(found)}")
