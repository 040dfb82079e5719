"""Federated PatchCore: one defect detector from many sites' good parts."""

from typing import TYPE_CHECKING, Any

from fedrobust.errors import FedRobustError

if TYPE_CHECKING:
    from fedrobust.detector import Detector, load_model
    from fedrobust.prediction import Prediction

__version__ = "0.1.0"
__all__ = ["Detector", "FedRobustError", "Prediction", "load_model"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the evaluator and --help start fast.
    if name in __all__:
        from fedrobust import detector

        return getattr(detector, name)
    raise AttributeError(f"module 'fedrobust' has no attribute {name!r}")
