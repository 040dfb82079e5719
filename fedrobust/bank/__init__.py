"""Memory banks: choosing their rows, searching them, and merging those of several sites."""

from fedrobust.bank.coreset import select_coreset
from fedrobust.bank.memory import MemoryBank

__all__ = ["MemoryBank", "select_coreset"]
