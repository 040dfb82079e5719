"""Scores a camera's folder as files arrive. A file's decision and the note that it was seen are one write."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_FRAME_BYTES
from fedrobust.core.progress import log
from fedrobust.data.decoding import IMAGE_SUFFIXES
from fedrobust.line.inspector import Fault, Frame, Inspection, Inspector
from fedrobust.line.record import ERROR, RecordError, Stamp, storable

_LEAST_PAUSE, _PAUSE_WHEN_FULL = 0.1, 5.0
_WRITTEN_OVER = "a file was written over before it was scored; give each frame its own name, or lower --settle"


def _stamp(path: str) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 (a folder may hold very many files)
    except OSError:
        return None
    return Stamp(status.st_size, status.st_mtime_ns)


@dataclass
class _Waiting:
    stamp: Stamp
    since: float
    unreadable: bool = False


class Watcher:
    """A file is read once it has not changed for `settle` seconds. If it is broken, it has `patience` to be mended."""

    def __init__(self, folder: Path, inspector: Inspector, settle: float, patience: float) -> None:
        self._folder, self._inspector, self._settle, self._patience = folder.resolve(), inspector, settle, patience
        self._done, self._waiting, self._said = inspector.record.stamps(), dict[str, _Waiting](), set[str]()
        self._unlisted = set[str]()

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)

    def _files(self) -> Iterator[str]:
        entered, failed = {self._inspector.record.folder.resolve(), self._folder}, list[OSError]()

        def is_new(folder: Path) -> bool:
            """Links can lead back."""
            known = len(entered)
            entered.add(folder.resolve())
            return len(entered) > known

        for folder, inner, names in os.walk(self._folder, onerror=failed.append, followlinks=True):
            inner[:] = [name for name in sorted(inner) if not name.startswith(".") and is_new(Path(folder, name))]
            for name in (name for name in names if not name.startswith(".")):
                if (suffix := os.path.splitext(name)[1].lower()) in IMAGE_SUFFIXES:  # noqa: PTH122
                    yield f"{folder}{os.sep}{name}"
                else:
                    self._warn_once(f"{self._folder}: files that end in {suffix!r} are not scored")
        unlisted = {f"{error.filename}: is not being watched: {error.strerror}" for error in failed}
        for text in unlisted - self._unlisted:
            log.warning("%s", text)
        self._unlisted = unlisted

    def _due(self) -> list[str]:
        """The files that have settled, oldest first."""
        now, waiting = time.monotonic(), {}
        for path in self._files():
            if (stamp := _stamp(path)) and stamp != self._done.get(storable(path)):
                known = self._waiting.get(path)
                waiting[path] = known if known and known.stamp == stamp else _Waiting(stamp, now)
                if known and known.stamp != stamp and stamp.size <= known.stamp.size:
                    self._warn_once(f"{self._folder}: {_WRITTEN_OVER}")
        for path in self._waiting.keys() - waiting.keys():
            log.warning("%s: went away before it was scored", path)
        self._waiting = waiting
        due = (p for p, w in waiting.items() if now - w.since >= (self._patience if w.unreadable else self._settle))
        return sorted(due, key=lambda path: (waiting[path].stamp.modified, path))

    def _read(self, path: str, size: int) -> Frame:
        if size > MAX_FRAME_BYTES:
            return Frame(path, None, error=f"{path}: is over the limit of {MAX_FRAME_BYTES:,} bytes")
        try:
            return Frame.decoded(path, Path(path).read_bytes(), self._inspector.model.current.detector)
        except OSError as error:
            return Frame(path, None, error=f"{path}: {error.strerror}")

    def _decided_before(self, name: str, content: bytes | None) -> bool:
        """A file that was only touched, or that got its last bytes after all of its pixels, is the same frame."""
        if name not in self._done or content is None:
            return False
        earlier, size = self._inspector.record.decision_on(name), self._done[name].size
        same_start = hashlib.sha256(content[:size]).hexdigest() == earlier["sha256"]
        return same_start and (earlier["decision"] != ERROR or size == len(content))

    def _take(self, path: str) -> Inspection | None:
        waiting, name, found = self._waiting[path], storable(path), None
        frame = self._read(path, waiting.stamp.size)
        if _stamp(path) != waiting.stamp:
            return None
        if frame.error and not waiting.unreadable:
            waiting.unreadable = True
            return None
        if self._decided_before(name, frame.content):
            with suppress(RecordError):  # the next start will find it again
                self._inspector.record.restamp(name, waiting.stamp, hashlib.sha256(frame.content or b"").hexdigest())
        elif (found := self._inspector.inspect(frame, waiting.stamp)).fault is Fault.RECORD:
            return found
        self._done[name] = self._waiting.pop(path).stamp
        return found

    def decisions(self, once: bool = False) -> Iterator[Inspection]:
        """For ever, or with `once` until no file is waiting. A file that cannot be recorded is tried again."""
        while True:
            started, due = time.monotonic(), self._due()
            pause = max(_LEAST_PAUSE, time.monotonic() - started) * (not due)
            for found in filter(None, map(self._take, due)):
                yield found
                if found.fault is Fault.RECORD:
                    require(not once, f"{found.decision.source}: {found.decision.error}")
                    pause = _PAUSE_WHEN_FULL
                    break
            if once and not self._waiting:
                return
            time.sleep(pause)
