"""Playing all sites on this machine, honest and attacking."""

from fedrobust.compat import offline

offline.switch_off()
