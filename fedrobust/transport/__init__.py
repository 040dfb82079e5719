"""Requests, updates and models as Flower's records."""

from fedrobust.compat import offline

offline.switch_off()
