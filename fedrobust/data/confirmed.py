"""Good photos that the user vouches for, which the check of labels then leaves alone."""

from collections.abc import Sequence
from pathlib import Path

from fedrobust.core.errors import require

FEEDBACK = "feedback"  # where operators' marks are copied to
_FOLDERS = ("confirmed", FEEDBACK)
HOW_TO_CONFIRM = "Move a defective one to NG, and a good one into a folder named 'confirmed' beside it"


def is_feedback(photo: Path) -> bool:
    """Whether the photo is one that an operator marked, and so is no fair sample of its label."""
    return photo.parent.name.casefold() == FEEDBACK


class Confirmed:
    """A photo is confirmed if it lies in a folder of that name, or in one of the listed files and folders."""

    def __init__(self, listed: Sequence[Path] = ()) -> None:
        for path in listed:
            require(path.exists(), f"data.confirmed_good: {path} is no file or folder")
        self._listed = {path.resolve() for path in listed}

    def __contains__(self, photo: Path) -> bool:
        if photo.parent.name.casefold() in _FOLDERS:
            return True
        return bool(self._listed) and not self._listed.isdisjoint([photo.resolve(), *photo.resolve().parents])
