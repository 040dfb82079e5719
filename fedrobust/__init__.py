"""Federated visual inspection: one defect detector from many sites' parts."""

import importlib
from typing import TYPE_CHECKING, Any

from fedrobust.core import __version__ as __version__
from fedrobust.core.errors import FedRobustError

if TYPE_CHECKING:
    from fedrobust.api import Run, run_simulation, run_study
    from fedrobust.detector.detector import Detector
    from fedrobust.detector.loading import load_model
    from fedrobust.scoring.prediction import Prediction

__all__ = ["Detector", "FedRobustError", "Prediction", "Run", "load_model", "run_simulation", "run_study"]
_MODULES = {
    "Detector": "detector.detector",
    "Prediction": "scoring.prediction",
    "load_model": "detector.loading",
    **dict.fromkeys(("Run", "run_simulation", "run_study"), "api"),
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the evaluator and --help start fast.
    if name in _MODULES:
        return getattr(importlib.import_module(f"fedrobust.{_MODULES[name]}"), name)
    raise AttributeError(f"module 'fedrobust' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*globals(), *__all__]
