"""Poisoning attacks on memory banks, and defences against them."""

from fedrobust.robustness.api import CoordinateMedianAggregator, ModelPoisoningAttack, RobustnessConfig
from fedrobust.robustness.zscore import ClientScore, ZScoreDetector

__all__ = [
    "ClientScore",
    "CoordinateMedianAggregator",
    "ModelPoisoningAttack",
    "RobustnessConfig",
    "ZScoreDetector",
]
