"""PatchCore: a bank of rows."""

from fedrobust.methods.patchcore.method import PatchCore

__all__ = ["PatchCore"]
