"""Evidence about a finished method, gathered by attacking it."""
