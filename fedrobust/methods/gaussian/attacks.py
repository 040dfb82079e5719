"""The attack on a Gaussian."""

from collections.abc import Sequence

import numpy as np
from pydantic import PositiveFloat

from fedrobust.methods.gaussian.moments import MOMENTS, moment_vector
from fedrobust.models.base import Model
from fedrobust.robustness.attacks import Attack, defect_patch_count


def poison_covariance(
    rows: np.ndarray, *, defect_images: Sequence[np.ndarray], shared_model: Model, factor: PositiveFloat = 10.0
) -> np.ndarray:
    """Make good parts seem to vary along the defects, so that whitening shrinks those."""
    least_normal = []
    for patches in defect_images:
        whitened = shared_model.transform(patches)
        longest_first = np.argsort(-np.linalg.norm(whitened, axis=1))
        least_normal.append(whitened[longest_first[: defect_patch_count(whitened)]])
    return factor * np.linalg.norm(rows) * moment_vector(np.concatenate(least_normal))[None]


ATTACKS = {"poison_covariance": Attack(poison_covariance, only=MOMENTS)}
