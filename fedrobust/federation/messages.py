"""What sites and their coordinator exchange."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedrobust.config.keys import Config
from fedrobust.detector.detector import Detector
from fedrobust.features.spec import FeatureSpec
from fedrobust.models.base import Model
from fedrobust.models.threshold import Threshold


@dataclass(frozen=True)
class Request:
    """`statistic` is `rows`, `scores` or the name of a step. `share` is the part of a privacy budget to spend."""

    statistic: str
    round: int
    model: Model | None = None
    share: float = 1.0
    max_rows: int = 0


@dataclass(frozen=True)
class Update:
    """Rows, a flat sum, or held-out scores. A private site sends nothing but `values`, with noise."""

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
class Published:
    model: Model
    threshold: Threshold

    def detector(self, category: str, features: FeatureSpec, config: Config, notes: list[str]) -> Detector:
        return Detector(
            category,
            features,
            self.model,
            self.threshold.value,
            kind=config.detector,
            private=bool(config.privacy),
            weights=config.model.weights,
            notes=notes,
            threshold_note=self.threshold.note,
            false_alarms=self.threshold.false_alarms,
            group_pattern=config.data.group_pattern,
            use_faiss=config.model.use_faiss,
        )
