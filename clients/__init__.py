"""The Flower client: honest and attacking sites."""

import fedrobust.offline  # noqa: F401 (must come before Flower)
from fedrobust.clients.app import client_app

__all__ = ["client_app"]
