"""Memory banks: choosing their rows, searching them, and merging those of several sites."""

from fedrobust.bank.coreset import select_coreset

__all__ = ["select_coreset"]
