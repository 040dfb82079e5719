"""From a study's results to a page that someone can decide from."""
