"""Scores a camera's folder as files arrive. A file's decision and the note that it was seen are one write."""

import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from fedrobust.core.errors import require
from fedrobust.core.limits import MAX_FRAME_BYTES
from fedrobust.core.progress import log
from fedrobust.data.decoding import IMAGE_SUFFIXES
from fedrobust.line.inspector import Fault, Frame, Inspection
from fedrobust.line.line import ONLY_PRODUCT, Line
from fedrobust.line.record import ERROR, RecordError, Stamp, storable

_LEAST_PAUSE = 0.1
_PAUSE_WHEN_FULL = 5.0
_WRITTEN_OVER = "was written over before it was scored; give each frame its own name, or lower --settle"
_WENT_AWAY = "went away before it was scored"
_GLIMPSES = 16
_GLIMPSE_BYTES = 64


class _Status(NamedTuple):
    stamp: Stamp
    inode: int
    written: int  # by the camera's clock, which puts the files in order


def _status(path: str) -> _Status | None:
    try:
        found = os.stat(path)  # noqa: PTH116 (a folder may hold very many files)
    except OSError:
        return None
    changed = (found.st_mtime_ns + found.st_ctime_ns) // 2  # a camera's own clock may stand still
    return _Status(Stamp(found.st_size, changed), found.st_ino, found.st_mtime_ns)


def _glimpse(path: str, size: int) -> bytes:
    """Some bytes from all over the later part of a file's first `size`. A writer may go back to its header."""
    starts = range(size // 4, size, max(_GLIMPSE_BYTES, size // _GLIMPSES))
    with suppress(OSError), Path(path).open("rb", buffering=0) as file:
        return b"".join(os.pread(file.fileno(), min(_GLIMPSE_BYTES, size - start), start) for start in starts)
    return b""


@dataclass
class _Waiting:
    status: _Status
    since: float
    glimpse: bytes
    unreadable: bool = False

    def is_replaced(self, path: str, now: _Status) -> bool:
        """Whether the file now holds another frame, and not more of this one. Zeros may be bytes yet to come."""
        size = self.status.stamp.size
        pairs = zip(self.glimpse, _glimpse(path, size), strict=False)
        return now.stamp.size < size or any(old and old != new for old, new in pairs)


class Watcher:
    """A file is read once it has not changed for `settle` seconds. If it is broken, it has `patience` to be mended."""

    def __init__(self, folder: Path, line: Line, settle: float, patience: float) -> None:
        self._folder = folder.resolve()
        self._line = line
        self._settle = settle
        self._patience = patience
        self._done = line.record.stamps()
        self._waiting = dict[str, _Waiting]()
        self._said = set[str]()
        self._unlisted = set[str]()
        self._lost = list[Frame]()

    def _warn_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)

    def _files(self) -> Iterator[str]:
        entered = {self._line.record.folder.resolve(), self._folder}
        failed = list[OSError]()

        def is_new(folder: Path) -> bool:
            """Links can lead back."""
            known = len(entered)
            entered.add(folder.resolve())
            return len(entered) > known

        for folder, inner, names in os.walk(self._folder, onerror=failed.append, followlinks=True):
            inner[:] = [name for name in sorted(inner) if not name.startswith(".") and is_new(Path(folder, name))]
            for name in (name for name in names if not name.startswith(".")):
                suffix = os.path.splitext(name)[1].lower()  # noqa: PTH122 (a Path for each of many files is slow)
                if suffix in IMAGE_SUFFIXES:
                    yield f"{folder}{os.sep}{name}"
                else:
                    self._warn_once(f"{self._folder}: files that end in {suffix!r} are not scored")
        unlisted = {f"{error.filename}: is not being watched: {error.strerror}" for error in failed}
        for text in unlisted - self._unlisted:
            log.warning("%s", text)
        self._unlisted = unlisted

    def _scan(self) -> None:
        """Bring the waiting files up to date, and note those whose frame is lost."""
        now = time.monotonic()
        waiting = {}
        for path in self._files():
            status = _status(path)
            known = self._waiting.get(path)
            if not status or status.stamp == self._done.get(storable(path)):
                continue
            if known and known.status == status:
                waiting[path] = known
                continue
            if known and known.is_replaced(path, status):
                self._lost.append(Frame(path, None, error=f"{path}: {_WRITTEN_OVER}"))
            waiting[path] = _Waiting(status, now, _glimpse(path, status.stamp.size))
        arrived = {waiting[path].status.inode: path for path in waiting.keys() - self._waiting.keys()}
        for path in sorted(self._waiting.keys() - waiting.keys()):
            gone = self._waiting[path]
            new_name = arrived.get(gone.status.inode)
            if not new_name or gone.is_replaced(new_name, waiting[new_name].status):
                self._lost.append(Frame(path, None, error=f"{path}: {_WENT_AWAY}"))
        self._waiting = waiting

    def _due(self) -> list[str]:
        """The files that have settled, oldest first."""
        now = time.monotonic()
        due = (
            p for p, w in self._waiting.items() if now - w.since >= (self._patience if w.unreadable else self._settle)
        )
        return sorted(due, key=lambda path: (self._waiting[path].status.written, path))

    def _read(self, path: str, size: int) -> Frame:
        if size > MAX_FRAME_BYTES:
            return Frame(path, None, error=f"{path}: is over the limit of {MAX_FRAME_BYTES:,} bytes")
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            return Frame(path, None, error=f"{path}: {error.strerror}")
        inspector = self._line.inspectors.get(self._product_of(path))
        return Frame.decoded(path, content, inspector.model.current.detector if inspector else None)

    def _product_of(self, path: str) -> str:
        """The product whose name is that of the file's folder, or of one above it, from the watched one down."""
        if ONLY_PRODUCT in self._line.inspectors:
            return ONLY_PRODUCT
        folder = Path(path).relative_to(self._folder).parent
        names = [each.as_posix() for each in (folder, *folder.parents)]
        return next((name for name in names if name in self._line.inspectors), "".join(folder.parts[:1]))

    def _inspect(self, frame: Frame, stamp: Stamp | None = None) -> Inspection:
        """The views of one part are the files that have one name, each in its own folder."""
        named = replace(frame, serial=frame.source, part=Path(frame.source).stem)
        return self._line.inspect(self._product_of(frame.source), named, stamp).inspection

    def _decided_before(self, name: str, content: bytes | None) -> bool:
        """A file that was only touched, or that got its last bytes after all of its pixels, is the same frame."""
        if name not in self._done or content is None:
            return False
        earlier = self._line.record.decision_on(name)
        size = self._done[name].size
        same_start = hashlib.sha256(content[:size]).hexdigest() == earlier["sha256"]
        return same_start and (earlier["decision"] != ERROR or size == len(content))

    def _take(self, path: str) -> Inspection | None:
        waiting = self._waiting[path]
        name = storable(path)
        found = None
        frame = self._read(path, waiting.status.stamp.size)
        if _status(path) != waiting.status:
            return None
        if frame.error and not waiting.unreadable:
            waiting.unreadable = True
            return None
        if self._decided_before(name, frame.content):
            with suppress(RecordError):  # the next start will find it again
                self._line.record.restamp(name, waiting.status.stamp, hashlib.sha256(frame.content or b"").hexdigest())
        elif (found := self._inspect(frame, waiting.status.stamp)).fault is Fault.RECORD:
            return found
        self._done[name] = self._waiting.pop(path).status.stamp
        return found

    def _inspections(self, due: list[str]) -> Iterator[Inspection]:
        while self._lost:
            found = self._inspect(self._lost[0])
            if found.fault is not Fault.RECORD:
                del self._lost[0]
            yield found
        yield from filter(None, map(self._take, due))

    def decisions(self, once: bool = False) -> Iterator[Inspection]:
        """For ever, or with `once` until no file is waiting. A file that cannot be recorded is tried again."""
        while True:
            started = time.monotonic()
            self._scan()
            due = self._due()
            pause = 0 if due else max(_LEAST_PAUSE, time.monotonic() - started)
            for found in self._inspections(due):
                yield found
                if found.fault is Fault.RECORD:
                    require(not once, f"{found.decision.source}: {found.decision.error}")
                    require(not self._line.record.loss, self._line.record.loss)
                    pause = _PAUSE_WHEN_FULL
                    break
            if once and not self._waiting:
                return
            time.sleep(pause)
