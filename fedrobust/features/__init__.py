"""From an image to its patch features."""
