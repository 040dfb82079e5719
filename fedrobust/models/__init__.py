"""What all methods build their models from: the interface of a model, memory banks and thresholds."""

from fedrobust.models.base import Model
from fedrobust.models.kind import Kind, Step

__all__ = ["Kind", "Model", "Step"]
