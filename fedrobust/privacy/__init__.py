"""Differential privacy. docs/privacy.md states what is promised, and proves it."""

from fedrobust.privacy.accountant import PrivacyAccountant
from fedrobust.privacy.gaussian import GaussianMechanism
from fedrobust.privacy.sanitizer import DPConfig, EmbeddingSanitizer

__all__ = ["DPConfig", "EmbeddingSanitizer", "GaussianMechanism", "PrivacyAccountant"]
