"""Checking a config against its data, and giving each site its images."""
