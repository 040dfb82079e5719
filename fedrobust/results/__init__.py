"""Measuring a run, and recording it."""
