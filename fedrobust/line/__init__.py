"""Adapting a finished model to its production line."""
