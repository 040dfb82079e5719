"""A finished model: saving, loading, scoring and exporting it."""
