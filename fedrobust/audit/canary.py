"""An empirical lower bound on epsilon, from telling releases with a planted image from releases without it.

The attacker knows every other image. The sums and the noise are made by the code that the sites run.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import betaincinv, ndtri

from fedrobust.clients.private import exact_sum, noisy_sum
from fedrobust.clients.site import Site
from fedrobust.data.images import Photo
from fedrobust.privacy.gaussian import exact_epsilon
from fedrobust.privacy.statistics import SCORES
from fedrobust.privacy.whitening import as_bank
from fedrobust.progress import Advance
from fedrobust.strategies.private_whitening import Seen

CONFIDENCE = 0.95
# A server may send any matrix, and the sensitivity is the same for all. A narrow one makes trials cheap.
_COLUMNS = 12


def play(
    site: Site, canary: Photo, transcript: Sequence[Seen], trials: int, noise_scales: Sequence[float], advance: Advance
) -> np.ndarray:
    """`[noise scales, 2, trials]` log-likelihood ratios: without the canary, then with it."""
    promise = site.config.differential_privacy.promise(site.enrolled)
    others = promise.quorum - promise.colluders - 1 if promise.shared else 0  # whose noise also hides it
    ratios = np.zeros((len(noise_scales), 2, trials))
    for seen in transcript:
        if seen.statistic != SCORES:
            bank = None if seen.matrix is None else as_bank(seen.matrix[:, -_COLUMNS:])
            worlds = [exact_sum(site, seen.statistic, bank, extra) for extra in ((), [canary])]
            direction = seen.share * (worlds[1] - worlds[0])
            for world, trial in np.ndindex(2, trials):
                exact = worlds[world]
                noise = sum(noisy_sum(site, exact, seen.share) - exact for _ in range(1 + others))
                ratios[:, world, trial] += direction @ (exact - worlds[0]) + np.multiply(
                    noise_scales, direction @ noise
                )
        advance(1)
    return ratios


def _error_bounds(absent: np.ndarray, present: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Clopper-Pearson upper limits of the false-positive and false-negative rates, which hold together."""

    def upper(errors: np.ndarray, n: int) -> np.ndarray:
        return np.where(errors < n, betaincinv(errors + 1, (n - errors).clip(1), (1 + CONFIDENCE) / 2), 1)

    false_positives = len(absent) - np.searchsorted(np.sort(absent), cuts, "right")
    return upper(false_positives, len(absent)), upper(np.searchsorted(np.sort(present), cuts, "right"), len(present))


def lower_bounds(absent: np.ndarray, present: np.ndarray, delta: float) -> dict[str, float]:
    """The cut-off is chosen on a fifth of the trials, and the errors are counted on the rest.

    `epsilon` assumes nothing, but cannot pass about log(trials / 4). `epsilon_if_gaussian` is the tighter
    bound of Nasr et al., 2023, for a mechanism whose privacy curve is a Gaussian's.
    """

    def plain(fpr: np.ndarray, fnr: np.ndarray) -> np.ndarray:
        return np.log(np.maximum((1 - delta - fnr) / fpr, (1 - delta - fpr) / fnr).clip(1))

    def shift(fpr: np.ndarray, fnr: np.ndarray) -> np.ndarray:
        return -ndtri(fpr) - ndtri(fnr)

    split = len(absent) // 5
    seen = np.sort(np.concatenate([absent[:split], present[:split]]))
    cuts = (seen[1:] + seen[:-1]) / 2
    found = []
    for measure in (plain, shift):
        best = cuts[[measure(*_error_bounds(absent[:split], present[:split], cuts)).argmax()]]
        found.append(float(measure(*_error_bounds(absent[split:], present[split:], best))[0]))
    return {
        "epsilon": found[0],
        "epsilon_if_gaussian": exact_epsilon(1 / found[1], delta) if found[1] > 0 else 0.0,
        "most_it_could_show": -math.log(((1 - CONFIDENCE) / 2) ** (-1 / (len(absent) - split)) - 1),
    }
