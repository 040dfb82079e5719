"""The figures by which a study's settings are compared."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedrobust.evaluation.spro import MAX_FPRS
from fedrobust.report.words import plain

_RATES = ("escape_rate", "false_alarm_rate", "escapes_at_false_alarm_rate", "mistakes")


@dataclass(frozen=True)
class Metric:
    """A figure of the summary, such as image AUROC, or AUC-sPRO up to `limit`."""

    key: str
    limit: float = 0.3

    def __post_init__(self) -> None:
        assert self.limit in MAX_FPRS

    @property
    def name(self) -> str:
        return plain(f"auc_spro_{self.limit:g}" if self.key == "auc_spro" else self.key)

    @property
    def is_rate(self) -> bool:
        """Whether it is a share of wrong decisions, and no score."""
        return self.key in _RATES

    @property
    def sign(self) -> int:
        """1 where higher is better, and -1 where lower is."""
        return -1 if self.is_rate else 1

    @property
    def spec(self) -> str:
        return ".1%" if self.is_rate else ".3f"

    def change(self, difference: float) -> str:
        return f"{100 * difference:+z.0f} points" if self.is_rate else f"{difference:+.3f}"

    def of(self, figures: Mapping[str, Any] | None) -> float:
        if not figures:  # not every kind of model has every arm
            return np.nan
        if self == MISTAKES:
            return ESCAPES.of(figures) + FALSE_ALARMS.of(figures)
        value = figures[self.key][str(self.limit)] if self.key == "auc_spro" else figures.get(self.key)
        return np.nan if value is None else value


AUROC = Metric("image_auroc")
FALSE_ALARMS = Metric("false_alarm_rate")
ESCAPES = Metric("escape_rate")
MISTAKES = Metric("mistakes")  # their sum, at the model's own threshold
EQUAL_ESCAPES = Metric("escapes_at_false_alarm_rate")
OTHER_METRICS = (EQUAL_ESCAPES, *map(Metric, ("average_precision", "f1_max", "aupimo")))
