"""Audits of a finished detector or classifier, and of a config's privacy."""
