"""From a model's patch scores to an image's score, map and boxes."""
