"""The screen that `serve` and `watch` give an operator. docs/station.md describes it."""
