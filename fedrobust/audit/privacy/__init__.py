"""Auditing a config's privacy."""
