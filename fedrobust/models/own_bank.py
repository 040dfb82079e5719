"""A site's own bank beside the shared model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.hashing import digest
from fedrobust.models.base import Arrays, Model, Scorer

if TYPE_CHECKING:
    from torch import nn

# The own bank decides a patch only where it is clearly nearer. docs/robustness.md says why. Stored models are
# scored with this, so changing it takes a new format version.
_OWN_WEIGHT = 1.2


def _lower(shared: Any, own: Any) -> Any:
    """Takes arrays or tensors."""
    return shared.clip(max=_OWN_WEIGHT * own)


@dataclass(frozen=True, eq=False)
class WithOwnBank(Model):
    shared: Model
    own: Model

    def dump(self) -> Arrays:
        own = self.own.dump()
        return self.shared.dump() | {"own_bank": own["bank"], "own_sites": own["sites"]}

    def module(self) -> "nn.Module":
        from fedrobust.models.modules import Combined

        return Combined(_lower, self.shared.module(), self.own.module())

    def scorer(self, search: Search) -> Scorer:
        shared, own = self.shared.scorer(search), self.own.scorer(search)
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
