"""One experiment, from its plan through Flower to its figures and files."""
