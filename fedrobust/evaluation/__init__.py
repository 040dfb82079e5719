"""Exact AUC-sPRO and AUROC. Nothing here imports torch, Flower or Ray."""

from fedrobust.evaluation.metrics import evaluate_maps

__all__ = ["evaluate_maps"]
