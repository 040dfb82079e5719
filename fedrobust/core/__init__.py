"""Helpers that know nothing of detectors or federations."""

__version__ = "0.3.0"
