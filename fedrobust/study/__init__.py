"""A grid of experiments that share one start of Ray and one embedding of each image."""
