"""The model of a private PatchCore site: its own bank, which never leaves it, and the Gaussian beside that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedrobust.bank.search import Search
from fedrobust.core.errors import require
from fedrobust.core.hashing import digest
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.models.base import Arrays, Model, Scorer
from fedrobust.models.growth import NewImages
from fedrobust.models.memory_bank import MemoryBank

if TYPE_CHECKING:
    from torch import nn

WEIGHT = "gaussian_weight"
_LEAST_LENGTH = 1e-12  # a power of 0 has no gradient


@dataclass(frozen=True, eq=False)
class BankBesideGaussian(Model):
    """A patch scores its distance to the bank, times its length under the Gaussian to the power of `weight`."""

    bank: MemoryBank
    gaussian: Whitening
    weight: float

    def __post_init__(self) -> None:
        require(0 <= self.weight <= 1, "the weight of its Gaussian must be from 0 to 1")

    def _combined(self, distances: Any, lengths: Any) -> Any:
        """They may be arrays or tensors."""
        return distances * lengths.clip(min=_LEAST_LENGTH) ** self.weight

    def dump(self) -> Arrays:
        return self.bank.dump() | {"gaussian": self.gaussian.matrix, WEIGHT: np.array(self.weight)}

    @classmethod
    def load(cls, arrays: Arrays) -> Self:
        return cls(MemoryBank.load(arrays), Whitening(arrays["gaussian"]), float(arrays[WEIGHT].item()))

    def module(self) -> "nn.Module":
        from fedrobust.models.modules import Combined

        return Combined(self._combined, self.bank.module(), self.gaussian.module())

    def scorer(self, search: Search) -> Scorer:
        distances = self.bank.scorer(search)
        lengths = self.gaussian.scorer(search)
        return lambda patches: self._combined(distances(patches), lengths(patches))

    @cached_property
    def key(self) -> str:
        return digest(self.bank.key, self.gaussian.key, self.weight)

    @property
    def parts(self) -> list[Model]:
        return [self.bank, self.gaussian]

    def from_parts(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        return np.asarray(self._combined(*scores))

    def shared_and_own(self) -> tuple[Model, Model]:
        return self.gaussian, self.bank

    def with_good_images(self, images: NewImages) -> Self:
        return replace(self, bank=MemoryBank.of(images.cover(self.bank.rows, lambda patches: patches)))
