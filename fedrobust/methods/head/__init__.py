"""A head on the frozen backbone's patches, which the sites train together. See README.md beside this."""

from fedrobust.methods.head.method import Head

__all__ = ["Head"]
