"""Federated averaging for banks."""

from typing import Any

from fedrobust.strategies.bank import BankStrategy


class FedAvg(BankStrategy):
    """The sample-weighted mean of rows matched across sites. Takes the options of `BankStrategy`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("fedavg", **options)
