"""The ClientApp, which hands Flower's messages to a site."""

from fedrobust.compat import offline

offline.switch_off()
