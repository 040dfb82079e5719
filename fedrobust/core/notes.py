"""What a run could not measure or promise, with a type by which reports can choose notes whatever their wording."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import Self


class NoteType(StrEnum):
    SYNTHETIC = auto()
    SET_ASIDE = auto()
    DATA = auto()
    SAMPLING = auto()
    SUBSTITUTION = auto()
    LABELS = auto()
    LEAK = auto()
    TEACHING = "lessons"  # as stored summaries have it
    SHRINKING = auto()
    UNMEASURED = auto()
    THRESHOLD = auto()
    FALSE_ALARMS = auto()
    SITE_MODELS = auto()
    DEFENCE = auto()
    SECURE_SUM = auto()
    PRIVACY = auto()


class Note(str):
    type: NoteType

    @classmethod
    def of(cls, kind: NoteType, texts: Iterable[str]) -> list[Self]:
        """Without the empty ones."""
        notes = [cls(text) for text in texts if text]
        for note in notes:
            note.type = kind
        return notes
