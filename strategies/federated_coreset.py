"""The default: a union of the sites' banks."""

from typing import Any

from fedrobust.strategies.bank import BankStrategy


class FederatedCoreset(BankStrategy):
    """Draws each site's share, then cuts the pool farthest-first. Takes the options of `BankStrategy`."""

    def __init__(self, **options: Any) -> None:
        super().__init__("federated_coreset", **options)
