"""What the live view shows: this shift's counts, the latest parts, and their pictures."""

import io
import threading
from collections import Counter, deque
from collections.abc import Sequence
from datetime import datetime, time, timedelta
from typing import Any

from PIL import Image

from fedrobust.line.history import History, Search
from fedrobust.line.inspector import Frame, Inspection
from fedrobust.line.line import Alarm
from fedrobust.line.record import timestamp

_LATEST_PARTS = 12
_REMEMBERED_FRAMES = 4
PREVIEW_SIDE = 1280


def shift_start(now: datetime, starts: Sequence[time]) -> datetime:
    """When the shift that holds this local time began."""
    days = (now.date(), now.date() - timedelta(days=1))
    return max(start for day in days for each in starts if (start := datetime.combine(day, each)) <= now)


def as_jpeg(picture: Image.Image, side: int | None) -> bytes:
    """With no `side`, at the picture's own size."""
    step = -(-max(picture.size) // side) if side else 1
    file = io.BytesIO()
    picture.reduce(step).save(file, "JPEG", quality=85 if side else 95)
    return file.getvalue()


class LiveView:
    """A line's listener, which all screens share. Each decision is counted once, however many ask."""

    def __init__(self, history: History, shifts: Sequence[time]) -> None:
        self._history = history
        self._shifts = shifts
        self._lock = threading.Lock()
        self._frames = deque[tuple[int, Frame]](maxlen=_REMEMBERED_FRAMES)
        self._preview = (0, b"")
        self._shift = datetime.min
        self._counts = Counter[str]()
        self._counted_up_to = 0

    def decided(self, inspection: Inspection, frame: Frame | None) -> None:
        if inspection.number and frame and frame.picture:
            self._frames.append((inspection.number, frame))

    def alarm_changed(self, alarm: Alarm, standing: list[Alarm]) -> None:
        """A screen reads the alarms from the line."""

    def frame(self, number: int) -> Frame | None:
        """One of the very last frames, which the record need not have kept."""
        return dict(self._frames.copy()).get(number)

    def preview(self, number: int) -> bytes | None:
        frame = self.frame(number)
        if not (frame and frame.picture):
            return None
        preview = self._preview
        if preview[0] != number:
            preview = self._preview = number, as_jpeg(frame.picture, PREVIEW_SIDE)
        return preview[1]

    def state(self) -> dict[str, Any]:
        with self._lock:
            latest = self._history.newest(Search(), _LATEST_PARTS)
            shift = shift_start(datetime.now(), self._shifts)
            if shift != self._shift:
                self._shift = shift
                self._counts = Counter(parts=0, rejected=0, errors=0)
                self._counted_up_to = 0
            if latest and latest[0]["id"] > self._counted_up_to:
                self._counts.update(self._history.counts(shift, self._counted_up_to, latest[0]["id"]))
                self._counted_up_to = latest[0]["id"]
            return {"latest": latest, "shift": {"since": timestamp(shift), **self._counts}}
