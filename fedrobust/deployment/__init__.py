"""The ServerApp and ClientApp under `flwr run`, where each node knows only its own folder."""

from fedrobust.compat import offline

offline.switch_off()
