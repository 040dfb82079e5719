"""Flower strategies, which hand Flower's messages to a coordinator. They work in any ServerApp on the Message API."""

from fedrobust.strategies.bank import BankStrategy, CoordinateMedian, FedAvg, FederatedCoreset
from fedrobust.strategies.zscore import ZScoreFilter, robust_strategy

__all__ = ["BankStrategy", "CoordinateMedian", "FedAvg", "FederatedCoreset", "ZScoreFilter", "robust_strategy"]
