"""What sets the scores of a model with lessons. Stored models rely on these, so a change takes a new format version."""

import math

import numpy as np

TOP_SHARE = 0.01  # of the patches, whose mean distance is the image's
MISSING_SHARE = 0.03  # the same, for the patches that an image lacks
LIKEST_EXEMPLARS = 3
CANDIDATES = 16  # the patches farthest from the bank, which lessons are learned from and applied to
BEST_CANDIDATES = 2  # whose mean is an image's score under a lesson
LEAST_DISTANCE = 1e-3  # an image that is in the bank has none, and a logarithm is taken
SLOPE = 0.15  # of the logarithm of the score, for one standard deviation
MOST_EXPONENT = 20

# The names of a bank's scores. Every bank has the first two.
BANK = "bank"
WHOLE_IMAGE = "whole image"
OUT_OF_PLACE = "out of place"
MISSING = "missing"
SPECK = "speck"


def top_count(share: float, watched: np.ndarray) -> int:
    return math.ceil(share * watched.sum())
