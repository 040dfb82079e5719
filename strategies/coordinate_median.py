"""The coordinate-wise median for banks."""

from typing import Any

from fedrobust.strategies.bank import BankStrategy


class CoordinateMedian(BankStrategy):
    """The median of rows matched across sites. Takes the options of `BankStrategy`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("coordinate_median", **options)
