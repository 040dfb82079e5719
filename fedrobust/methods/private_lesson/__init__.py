"""The private form of the head: one noisy sum over the defective photos. See README.md beside this."""

from fedrobust.methods.private_lesson.method import PrivateLesson

__all__ = ["PrivateLesson"]
