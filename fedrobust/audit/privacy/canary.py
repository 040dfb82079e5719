"""An empirical lower bound on epsilon, from telling releases with a planted image from releases without it.

The attacker knows every other image. The sums and the noise are made by the code that the sites run.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from fedrobust.core.progress import Advance
from fedrobust.data.images import Photo
from fedrobust.evaluation.intervals import CONFIDENCE, upper_limit
from fedrobust.federation.private_site import PrivateSite
from fedrobust.privacy.gaussian import exact_epsilon
from fedrobust.updates.base import DEFECTIVE, GOOD
from fedrobust.updates.messages import SCORES, RoundTranscript

_VALUES = 78


def play(
    site: PrivateSite,
    canary: Photo,
    transcript: Sequence[RoundTranscript],
    trials: int,
    noise_scales: Sequence[float],
    advance: Advance,
    defective: bool = False,
) -> np.ndarray:
    """`[noise scales, 2, trials]` log-likelihood ratios: without the canary, then with it as a good or defective image.

    To make trials cheap, a sum is rotated so that all of the canary lies in a few values, and only those get noise.
    Gaussian noise is the same in every direction, so the attacker loses nothing by that.
    """
    guarantee = site.guarantee
    assert guarantee
    ratios = np.zeros((len(noise_scales), 2, trials))
    for request in (seen.request for seen in transcript):
        if (
            request.statistic != SCORES
            and (DEFECTIVE if defective else GOOD) in site.round(request.statistic).photo_sets
        ):
            moved = site.exact(request, [canary]) - site.exact(request)
            moved = np.array([np.linalg.norm(block) for block in np.array_split(moved, min(_VALUES, len(moved)))])
            exact = np.broadcast_to(np.outer((0, 1), moved)[:, None], (2, trials, len(moved)))
            noise = sum(guarantee.with_noise(exact, request.share) - exact for _ in range(guarantee.adding))
            ratios += request.share * (exact @ moved + np.multiply.outer(noise_scales, noise @ moved))
        advance(1)
    return ratios


def _error_bounds(absent: np.ndarray, present: np.ndarray, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Upper limits of the false-positive and false-negative rates, which hold together."""
    passed, missed = (np.searchsorted(np.sort(ratios), cuts, "right") for ratios in (absent, present))
    return upper_limit(len(absent) - passed, len(absent)), upper_limit(missed, len(present))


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
