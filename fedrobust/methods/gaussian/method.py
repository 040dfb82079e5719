"""Learns a Gaussian of good patches from sums over images. docs/privacy.md has the method."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedrobust.bank.coreset import projection
from fedrobust.methods.base import Method
from fedrobust.methods.gaussian.attacks import ATTACKS
from fedrobust.methods.gaussian.beside_bank import WEIGHT, BankBesideGaussian
from fedrobust.methods.gaussian.model import Whitening
from fedrobust.methods.gaussian.moments import MOMENTS, moment_matrix, moment_vector
from fedrobust.methods.images import SiteImages
from fedrobust.methods.settings import Settings
from fedrobust.models.base import Arrays, Model
from fedrobust.models.memory_bank import MemoryBank
from fedrobust.updates import PerImageVectors, Sums
from fedrobust.updates.messages import RoundTranscript

# These were chosen on training images with drawn defects, and are the same for all categories.
_LEAST_SIGNAL = 30  # below this, little is learned
_COUNT_SHARE = 0.03
_LEAST_ROUNDS = 8
_MOST_ROUNDS = 100
_LEAST_WIDTH = 32
_MOST_WIDTH = 128
_WEIGHT_BESIDE_A_BANK = 0.1  # chosen on tuning images, where a larger one lost to the bank alone
_LEAST_VALUE = 1e-17  # products of smaller ones are subnormal, which processors are very slow at
_NOISE_FLOOR = 0.25
_SHRINKAGE = 0.1  # of the mean eigenvalue, where there is no noise to set a floor


def _signal(count: float, noise_std: float) -> float:
    """The images for each unit of noise, on a sum that takes the whole budget."""
    return count / (noise_std * math.sqrt(_COUNT_SHARE)) if noise_std else math.inf


class Gaussian(Method):
    """A count of the images, which sizes a random projection, and then rounds that whiten that projection."""

    has_own_bank = True
    own_attacks = ATTACKS

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        count = max(_LEAST_ROUNDS, min(settings.rounds, _MOST_ROUNDS))
        moments = PerImageVectors(MOMENTS, (1 - _COUNT_SHARE) / count)
        self.rounds = [PerImageVectors("count", _COUNT_SHARE, is_count=True), *[moments] * count]

    def contribute(self, round: PerImageVectors, shared: Any, patches: np.ndarray, watched: np.ndarray) -> np.ndarray:
        """1, or the image's second moments. Only their shape is kept, so no bound has to be learned."""
        if round.is_count:
            return np.ones(1)
        return moment_vector(shared.transform(patches[watched]))

    def aggregate(self, round: PerImageVectors, shared: Any, combined: Sums) -> Whitening:
        if round.is_count:
            return self._random_projection(combined)
        return self._whitened_further(shared, combined)

    def _random_projection(self, count: Sums) -> Whitening:
        """The first map. More images, or less noise, pay for a wider one."""
        signal = max(_signal(count.total[0], count.noise_std), 0)
        width = 16 * np.round(9 * math.sqrt(signal) / 16)
        return Whitening(projection(self.shape[2], self.settings.seed, int(np.clip(width, _LEAST_WIDTH, _MOST_WIDTH))))

    @staticmethod
    def _whitened_further(shared: Whitening, moments: Sums) -> Whitening:
        """The map that shrinks the directions in which good patches vary, as far as they stand out from the noise.

        One round can only bring them down to the noise level, so the next round sees what they had hidden.
        """
        dim = shared.matrix.shape[1]
        values, vectors = np.linalg.eigh(moment_matrix(moments.total, dim))
        values = values.clip(0)
        largest_by_noise = moments.noise_std * math.sqrt(2 * dim)
        floor = _NOISE_FLOOR * largest_by_noise or _SHRINKAGE * values.mean() or 1
        whitened = shared.matrix @ (vectors / np.sqrt(values + floor))
        return Whitening((whitened / np.linalg.norm(whitened, 2)).astype(np.float32))

    @staticmethod
    def load(arrays: Arrays) -> Any:
        return BankBesideGaussian.load(arrays) if WEIGHT in arrays else Whitening(arrays["matrix"])

    @property
    def keeps_own_bank(self) -> bool:
        return self.settings.own_bank_leads or super().keeps_own_bank

    def beside_own_bank(self, shared: Any, images: SiteImages) -> Model:
        """The projection's width shows how far the images stood out from the noise. The least width earns nothing."""
        if not self.settings.own_bank_leads:
            return super().beside_own_bank(shared, images)
        rows = images.store.bank(images.good, self.settings.rule.bank_size, self.settings.seed)
        weight = _WEIGHT_BESIDE_A_BANK if shared.matrix.shape[1] > _LEAST_WIDTH else 0.0
        return BankBesideGaussian(MemoryBank.of(rows), shared, weight)

    def could_publish(self, model: Model) -> bool:
        if not isinstance(model, Whitening) or model.matrix.shape[1] > _MOST_WIDTH:
            return False
        return bool(np.abs(model.matrix[model.matrix != 0]).min(initial=1) >= _LEAST_VALUE)

    def privacy_facts(self, shared: Whitening, transcript: Sequence[RoundTranscript]) -> dict[str, Any]:
        return {"noisy_count": transcript[0].total.item(), "dimensions": shared.matrix.shape[1]}

    def photos_that_pay(self, noise_std: float) -> int:
        return math.ceil(_LEAST_SIGNAL * noise_std)

    def privacy_is_too_strict(self, transcript: Sequence[RoundTranscript]) -> bool:
        count = transcript[0]
        return _signal(count.total.item(), count.noise_std) < _LEAST_SIGNAL
