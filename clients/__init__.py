"""The Flower client: honest and attacking sites."""

import fedrobust.offline  # noqa: F401 (must come before Flower)
