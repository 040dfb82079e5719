"""What sites and their coordinator exchange."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedrobust.models.base import Model
from fedrobust.models.threshold import Threshold

ROWS = "rows"
SCORES = "scores"


@dataclass(frozen=True)
class Request:
    """What the coordinator asks a site for.

    Attributes:
        statistic: The name of one of the method's rounds, or `scores`.
        model: The shared model so far, if the answer depends on it.
        share: The part of a privacy budget to spend.
    """

    statistic: str
    round: int
    model: Model | None = None
    share: float = 1.0
    max_rows: int = 0


@dataclass(frozen=True)
class Update:
    """A site's answer: rows, a flat vector, or held-out scores. A private site sends only `values`, with noise."""

    values: np.ndarray
    images: int | None = None
    groups: np.ndarray | None = None  # a number for each score, where some images show the same part or lot
    suspect_share: float = 0.0  # beside scores: of the good images, left out by the check of labels


@dataclass(frozen=True)
class SecureSum:
    """The sum of these sites' updates, of which the coordinator sees no single one."""

    total: np.ndarray
    sites: list[int]


Replies = Mapping[int, Update | str] | SecureSum  # by site; text says why there is no update


@dataclass(frozen=True)
class RoundTranscript:
    """All that the coordinator saw of one sum, in units of its bound. `by_site` is empty under a secure sum."""

    request: Request
    total: np.ndarray
    noise_std: float
    by_site: dict[int, np.ndarray]


@dataclass(frozen=True)
class Published:
    """The shared model, with the threshold that all sites' held-out scores give it."""

    model: Model
    threshold: Threshold
