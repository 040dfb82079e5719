"""The interface of every model. docs/extending.md builds one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest, file_digest
from fedrobust.core.precision import full_precision
from fedrobust.data.specks import CHANNELS, Steps
from fedrobust.models.growth import NewImages

if TYPE_CHECKING:
    from torch import nn

    from fedrobust.data.images import Photo

NO_SITE = -1
DISTANCE = "distance"  # the name of a model's score, where it has only one
NEW_KIND = "a new kind"

Shape = tuple[int, int, int]  # of one image's patches: grid height, grid width, features
Arrays = dict[str, np.ndarray]
Scorer = Callable[[np.ndarray], np.ndarray]


class Judgement(NamedTuple):
    """An image's patch scores `[h, w]`, and what lies behind the highest.

    Attributes:
        score_name: Which of the model's scores that is.
        kind: The kind of defect that it looks like, or `NEW_KIND`. None where the model knows no kinds.
    """

    grid: np.ndarray
    score_name: str = DISTANCE
    kind: str | None = None


Judge = Callable[[np.ndarray], Judgement]


def arrays_digest(arrays: Arrays) -> str:
    return digest(*(part for item in sorted(arrays.items()) for part in item))


class Model(ABC):
    """A function that gives each patch a score of 0 or more, higher where it is less normal. It never changes.

    Only `dump` and `module` have to be written.
    """

    scores_images: ClassVar[bool] = False  # its highest patch score is the image's, which smoothing must not lower
    is_scaled_at_site: ClassVar[bool] = False  # its site's good images set its scale, so no other threshold fits it

    @abstractmethod
    def dump(self) -> Arrays:
        """All that `load` needs, as arrays of numbers. They are what is sent to the sites, and saved.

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
            batch = torch.tensor(patches[None], device=search.device)
            return np.asarray(module(batch)[0].numpy(force=True))

        return score

    @property
    def speck_steps(self) -> Steps:
        """The steps at which it looks for specks. If there are any, its patches come `with_contrasts`."""
        return ()

    def features_for(self, part: "Model", features: Any) -> Any:
        """Of the features that this model is given, as an array or a tensor, those that a part of it takes."""
        return features[..., :-CHANNELS] if self.speck_steps and not part.speck_steps else features

    def judge(self, search: Search) -> Judge:
        """The `scorer` that also says why."""
        score = self.scorer(search)
        return lambda patches: Judgement(score(patches))

    @cached_property
    def key(self) -> str:
        """A name for caches, equal for models that give equal scores."""
        source = file_digest(Path(inspect.getfile(type(self))))  # a study's cache outlives an edit of it
        return digest(type(self), source, arrays_digest(self.dump()))

    @property
    def bank_rows(self) -> int:
        return len(self.dump().get("bank", ()))

    @property
    def parts(self) -> Sequence["Model"]:
        """The models whose scores are worth caching apart, since other models of the same sites share them."""
        return [self]

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """This model's scores, from those of its `parts`."""
        return scores[0]

    def shared_and_own(self) -> tuple["Model", "Model | None"]:
        """The model without a site's own bank, and that bank if it keeps one."""
        return self, None

    def transform(self, patches: np.ndarray) -> np.ndarray:
        """Patches in the space in which this model's scores are distances."""
        return patches

    def own_bank(self, rows: np.ndarray, site: int = NO_SITE) -> "Model":
        """Transformed patches as a bank whose distances are on this model's scale."""
        raise FedRobustError("this kind of model scores no distances between patches, so no own bank fits beside it")

    def with_good_images(self, images: NewImages) -> "Model":
        """The model that takes these images for good too. No other image scores higher under it."""
        raise FedRobustError("this kind of model cannot keep an own bank to add good images to")

    def unaware_of(self, photo: "Photo") -> "Model":
        """The model that is to test a photo which it has learned from: as much of it as has not, where that exists."""
        return self

    def watching(self, watched: np.ndarray) -> "Model":
        """The model for another ignore mask. `watched` is `[h, w]`, and false where the mask covers a patch."""
        return self


def check_scores(model: Model, shape: Shape, search: Search) -> None:
    """Try the model on an image of zeros, so that the outcome depends on no data."""
    try:
        scores = model.scorer(search)(np.zeros(shape, np.float32))
    except Exception as error:  # it may be another package's code
        raise FedRobustError(f"the model cannot score float32 patches of shape {list(shape)}: {error}") from error
    found = np.shape(scores)
    require(found == shape[:2], f"the model must give one score for each patch, {list(shape[:2])}, not {list(found)}")
