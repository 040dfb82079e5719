"""A run's guarantee, and the noise that keeps it. Site and server each work it out for themselves."""

import math
from dataclasses import dataclass

import numpy as np

from fedrobust.core.errors import require
from fedrobust.privacy.accountant import noise_multiplier
from fedrobust.privacy.gaussian import exact_epsilon
from fedrobust.privacy.noise import fine_step, with_noise

MAX_SECURE_SITES = 127
MAX_SECURE_IMAGES = 10_000
# Above any sum of that many unit vectors plus noise, so that SecAgg+ never clips.
SECURE_RANGE = 2.0**14
SECURE_MODULUS = 2**32


@dataclass(frozen=True)
class PrivacyGuarantee:
    """With `shared` noise, all but `dropouts` sites must answer, and `colluders` of them may reveal their noise."""

    epsilon: float
    delta: float
    sites: int
    shared: bool = False
    dropouts: int = 0
    colluders: int = 0
    sensitivity: float = 1.0

    def __post_init__(self) -> None:
        require(
            0.1 <= self.epsilon <= 100 and 0 < self.delta < 1, "epsilon must be from 0.1 to 100, and delta in (0, 1)"
        )
        require(
            not self.shared or (self.quorum >= 2 and self.quorum > self.colluders),
            f"differential_privacy.noise: of {self.sites} sites, {self.dropouts} dropouts and {self.colluders} "
            "colluders leave too few for a secure sum, which needs two sites, one of them honest",
        )
        require(
            not self.shared or self.sites <= MAX_SECURE_SITES,
            f"differential_privacy.noise: 'shared' takes at most {MAX_SECURE_SITES} sites, for its rounding",
        )

    @property
    def quorum(self) -> int:
        return self.sites - self.dropouts

    @property
    def adding(self) -> int:
        """The sites whose noise is sure to hide a release."""
        return self.quorum - self.colluders if self.shared else 1

    @property
    def levels(self) -> int:
        """Quantisation levels, as many as cannot overflow when all sites are added."""
        return SECURE_MODULUS >> self.sites.bit_length()

    @property
    def secure_sum(self) -> dict[str, float]:
        """The only terms of a secure sum under which a share of the noise is enough."""
        return {
            "sites": self.sites,
            "quorum": self.quorum,
            "range": SECURE_RANGE,
            "levels": self.levels,
            "modulus": SECURE_MODULUS,
        }

    @property
    def epsilon_of_one_site(self) -> float:
        """Of a site's releases on their own, which is all that is left against a server that breaks the secure sum."""
        return exact_epsilon(noise_multiplier(self.epsilon, self.delta) / math.sqrt(self.adding), self.delta)

    def site_std(self, share: float, length: int) -> float:
        """The noise that one site adds to each of `length` values, in a release that takes `share` of the budget."""
        std = self._std(share) * (1 + self._step(share) * math.sqrt(length))
        return std / math.sqrt(self.adding)

    def with_noise(self, exact: np.ndarray, share: float) -> np.ndarray:
        """A site's release of that sum, or one for each row of a stack of sums."""
        exact = exact.astype(np.float64, casting="safe")
        return with_noise(exact, self.site_std(share, exact.shape[-1]), self._step(share))

    def _std(self, share: float) -> float:
        return self.sensitivity * noise_multiplier(self.epsilon, self.delta) / math.sqrt(share)

    def _step(self, share: float) -> float:
        """Shared noise lies on the secure sum's own grid, which then has nothing to round."""
        return 2 * SECURE_RANGE / self.levels if self.shared else fine_step(self._std(share))
