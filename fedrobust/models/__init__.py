"""The kinds of model, and their thresholds."""

from fedrobust.models.base import Kind, Model, Step

__all__ = ["Kind", "Model", "Step"]
