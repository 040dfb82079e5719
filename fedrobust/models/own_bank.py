"""A site's own bank beside the shared model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.hashing import digest
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.growth import NewImages

if TYPE_CHECKING:
    from torch import nn

# The own bank decides a patch only where it is clearly nearer. docs/robustness.md says why. Stored models are
# scored with this, so changing it takes a new format version.
_OWN_WEIGHT = 1.2


def _lower(shared: Any, own: Any) -> Any:
    """The lower of two scores, the own bank's weighted. They may be arrays or tensors."""
    return shared.clip(max=_OWN_WEIGHT * own)


class DistanceModel(Model):
    """A model whose scores are distances between patches, so that a site can keep a bank of its own beside it."""

    def with_good_images(self, images: NewImages) -> Model:
        no_rows = self.transform(images.patches(0))[:0].astype(np.float32)
        return _with_larger_bank(self, no_rows, images)


def _with_larger_bank(shared: Model, own_rows: np.ndarray, images: NewImages) -> Model:
    rows = images.cover(own_rows, lambda patches: shared.transform(patches).astype(np.float32))
    return WithOwnBank(shared, shared.own_bank(rows))


@dataclass(frozen=True, eq=False)
class WithOwnBank(Model):
    """A shared model, overruled where a patch is clearly nearer to the site's own bank."""

    shared: Model
    own: Model

    def dump(self) -> Arrays:
        own = self.own.dump()
        return self.shared.dump() | {"own_bank": own["bank"], "own_sites": own["sites"]}

    def module(self) -> "nn.Module":
        from fedrobust.models.modules import Combined

        return Combined(_lower, self.shared.module(), self.own.module())

    def scorer(self, search: Search) -> Scorer:
        shared = self.shared.scorer(search)
        own = self.own.scorer(search)
        return lambda patches: _lower(shared(patches), own(patches))

    @cached_property
    def key(self) -> str:
        return digest(self.shared.key, self.own.key)

    @property
    def bank_rows(self) -> int:
        return self.shared.bank_rows + self.own.bank_rows

    @property
    def parts(self) -> list[Model]:
        return [*self.shared.parts, self.own]

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        return _lower(self.shared.from_parts(scores[:-1]), scores[-1])

    def shared_and_own(self) -> tuple[Model, Model]:
        return self.shared, self.own

    def with_good_images(self, images: NewImages) -> Model:
        return _with_larger_bank(self.shared, self.own.dump()["bank"], images)
