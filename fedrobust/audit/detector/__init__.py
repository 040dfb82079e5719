"""Auditing a detector."""
