"""Auditing a classifier."""
