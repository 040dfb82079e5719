"""How a head's logits and the bank's distances become scores.

Stored models rely on the constants here, so a change takes a new format version.
"""

from typing import NamedTuple

import numpy as np

from fedrobust.methods.lessons.scale import LEAST_DISTANCE

SCORING_PATCHES = 3  # the highest, whose mean logit is an image's
# A patch that is this many deviations nearer to the bank than usual is one that the bank holds, and so is good.
NEAREST = -3.0
DISCOUNT = 2.0  # of its logit, for each further deviation
# Heads find a defect's clearest patches, and the bank its extent. So the map is the bank's, raised by this share of
# what the heads add to the image's score, with the heads' peaks on top, which fall off this much faster than they do.
LIFT = 0.3
STEEPNESS = 5.0


class DistanceScale(NamedTuple):
    """The location and spread of the logarithms of a site's good patches' distances to its bank."""

    location: float
    spread: float

    def standardised(self, distances: np.ndarray) -> np.ndarray:
        return (np.log(distances.clip(LEAST_DISTANCE)) - self.location) / self.spread
