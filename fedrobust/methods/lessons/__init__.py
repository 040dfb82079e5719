"""Lessons: each site's own bank, and one vector that the federation learns from defects. See README.md beside this."""

from fedrobust.methods.lessons.method import Lessons

__all__ = ["Lessons"]
