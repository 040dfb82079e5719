"""The simulation's ServerApp and ClientApp under `flwr run`, where each node knows only its own folder."""

import fedrobust.offline  # noqa: F401 (must come before Flower)
