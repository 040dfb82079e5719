"""A plain image classifier on the backbone's features, as a baseline."""

from fedrobust.methods.classifier.method import ImageClassifier

__all__ = ["ImageClassifier"]
