"""A federation that keeps running: the processes of `fedrobust coordinator` and `fedrobust site`, and their folders."""

from fedrobust.compat import offline

offline.switch_off()
