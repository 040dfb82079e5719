"""Flower strategies for memory banks. They work in any ServerApp on the Message API."""

import fedrobust.offline  # noqa: F401 (must come before Flower)
from fedrobust.strategies.bank import BankStrategy
from fedrobust.strategies.coordinate_median import CoordinateMedian
from fedrobust.strategies.fedavg import FedAvg
from fedrobust.strategies.federated_coreset import FederatedCoreset
from fedrobust.strategies.zscore import ZScoreFilter, robust_strategy

__all__ = ["BankStrategy", "CoordinateMedian", "FedAvg", "FederatedCoreset", "ZScoreFilter", "robust_strategy"]
