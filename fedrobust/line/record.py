"""A line's decisions in SQLite, and the images that are kept with them. docs/serving.md describes the record."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path
from threading import RLock
from typing import Any, Literal, NamedTuple

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import atomic, flush
from fedrobust.core.progress import log
from fedrobust.line.tables import FORMAT_VERSION, RECORD_FILE, upgrade, version_of

KEPT = "kept"  # the folder of images
MODELS = "models"  # that of every model which has judged a part
Verdict = Literal["good", "defective", "error"]
GOOD: Verdict = "good"
DEFECTIVE: Verdict = "defective"
ERROR: Verdict = "error"

PLACES = 16  # cells along each side of a frame, by which defects are counted

_ERROR_SHARE = 0.1  # of the room for images, which is all that error frames may take
_UNMARKED = "image IS NOT NULL AND label IS NULL"


class RecordError(FedRobustError):
    """The record cannot be read or written, as when the disk is full."""


class MarkConflict(FedRobustError):
    """Somebody else has marked a decision since it was shown."""


@dataclass(frozen=True, kw_only=True)
class Decision:
    """A row of the table `decisions`, as it is first written.

    Attributes:
        view_of: The product of which this frame is one view. Its part gets a decision of its own.
        boxes: As JSON, the worst first.
        place: The cell in which the worst box has its centre, counted row by row.
    """

    time: str
    source: str
    sha256: str | None = None
    decision: Verdict
    score: float | None = None
    threshold: float | None = None
    model: str = ""
    error: str | None = None
    drift: str = ""
    product: str = ""
    view_of: str | None = None
    width: int | None = None
    height: int | None = None
    boxes: str | None = None
    place: int | None = None
    rejected_by: str | None = None
    kind: str | None = None


class Marking(NamedTuple):
    """What somebody says that a part was. With no `label`, it is unmarked again."""

    label: Verdict | None
    kind: str | None = None
    who: str | None = None


COLUMNS = (
    *("id", "time", "source", "sha256", "decision", "score", "threshold", "model", "error", "drift", "label", "image"),
    *("product", "view_of", "boxes", "rejected_by", "kind", "label_kind", "marked_by", "marked_at"),
)


def timestamp(time: datetime) -> str:
    """A time as the record has it, which sorts as text."""
    return time.astimezone(UTC).isoformat(timespec="milliseconds")


class Stamp(NamedTuple):
    """What a watched file looked like when it was read."""

    size: int
    modified: int


class KeptImage(NamedTuple):
    content: bytes
    suffix: str


def storable(text: str) -> str:
    """A file's name can hold bytes that are no UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def _highest_kept(folder: Path) -> int:
    """The last number of an earlier record that left images here. A new record goes on from it."""
    numbers = (path.stem.partition("_")[0] for path in (folder / KEPT).glob("[0-9]*"))
    return max((int(number) for number in numbers if number.isdecimal() and len(number) < 16), default=0)


class Record:
    """Threads may share it, and other processes may have it open. A write is on the disk when it returns."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self.folder = folder
        self.path = folder / RECORD_FILE
        self._lock = RLock()
        require(create or self.path.is_file(), f"{folder}: holds no {RECORD_FILE}; 'serve' and 'watch' write one")
        with self._errors_named():
            self._db = sqlite3.connect(self.path, timeout=30, check_same_thread=False, isolation_level=None)
            self._db.row_factory = sqlite3.Row
            version = version_of(self._db, self.path, may_be_new=create)
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;")
            if version < FORMAT_VERSION:
                upgrade(self._db)
            self._db.execute("SELECT * FROM kept").fetchall()  # which opens the write-ahead log
            flush(folder)
            self._files = {path: path.stat().st_ino for path in (self.path, Path(f"{self.path}-wal")) if path.exists()}
            self._first_id = 1 if self.latest(1) else 1 + _highest_kept(folder)
        self._has_warned = False

    @property
    def loss(self) -> str:
        """Says so if its files were removed or replaced. SQLite would go on writing where nobody can read."""
        for path, inode in self._files.items():
            try:
                is_there = path.stat().st_ino == inode
            except OSError:
                is_there = False
            if not is_there:
                return f"{path}: was removed or replaced while it was in use; start the command again"
        return ""

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except sqlite3.Error as error:
            raise RecordError(f"{self.path}: {error}") from error
        except OSError as error:
            raise RecordError(f"{error.filename or self.path}: {error.strerror}") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        with self._errors_named(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield
            loss = self.loss
            if loss:
                raise RecordError(loss)

    def _rows(self, query: str, *values: object) -> list[sqlite3.Row]:
        with self._errors_named():
            return self._db.execute(query, values).fetchall()

    def add(self, decision: Decision, image: KeptImage | None, most_bytes: int, stamp: Stamp | None = None) -> int:
        """Record a decision, and return its number. `most_bytes` is the room for images that nobody has marked."""
        values = asdict(decision)
        with self._writing():
            ((last,),) = self._rows("SELECT max(id) FROM decisions")
            number = values["id"] = last + 1 if last else self._first_id
            insert = f"INSERT INTO decisions ({', '.join(values)}) VALUES ({', '.join(':' + name for name in values)})"
            self._db.execute(insert, values)
            if stamp:
                self._db.execute("REPLACE INTO files VALUES (?, ?, ?, ?)", (decision.source, *stamp, number))
            if image and self._make_room(decision.decision, len(image.content), most_bytes):
                self._keep(number, image)
                self._db.execute("UPDATE kept SET bytes = bytes + ?", (len(image.content),))
        return number

    def _keep(self, number: int, image: KeptImage) -> None:
        name = f"{KEPT}/{number:08}{image.suffix}"
        if (self.folder / name).exists():  # it may be another record's, as after one was restored from a backup
            name = f"{KEPT}/{number:08}_{hashlib.sha256(image.content).hexdigest()[:12]}{image.suffix}"
        with atomic(self.folder / name, durable=True) as file:
            file.write(image.content)
        self._db.execute(
            "UPDATE decisions SET image = ?, image_bytes = ? WHERE id = ?", (name, len(image.content), number)
        )

    def _make_room(self, verdict: Verdict, size: int, most_bytes: int) -> bool:
        """Whether an image fits once older ones have gone. Errors go first, and a reject only for another."""
        if verdict == ERROR:
            ((errors,),) = self._rows(
                f"SELECT total(image_bytes) FROM decisions WHERE {_UNMARKED} AND decision = ?", ERROR
            )
            while errors and errors + size > _ERROR_SHARE * most_bytes:
                errors -= self._evict_oldest(ERROR)
        if size > most_bytes:
            return False
        by_worth = (ERROR, GOOD, DEFECTIVE)
        for cheapest in by_worth[: by_worth.index(verdict) + 1]:
            while self._bytes_kept() + size > most_bytes and self._evict_oldest(cheapest):
                pass
        return self._bytes_kept() + size <= most_bytes

    def _bytes_kept(self) -> int:
        return int(self._rows("SELECT bytes FROM kept")[0][0])

    def _evict_oldest(self, verdict: Verdict) -> int:
        """Delete the oldest unmarked image of such a decision. Returns its size, or 0 if there is none."""
        query = f"SELECT id, image, image_bytes FROM decisions WHERE {_UNMARKED} AND decision = ? ORDER BY id LIMIT 1"
        found = self._rows(query, verdict)
        if not found:
            return 0
        number, name, size = found[0]
        if verdict == DEFECTIVE and not self._has_warned:
            self._has_warned = True
            log.warning("images of rejects that nobody has marked are being deleted; raise --keep_megabytes")
        self.image_path(name).unlink(missing_ok=True)
        self._db.execute("UPDATE decisions SET image = NULL WHERE id = ?", (number,))
        self._db.execute("UPDATE kept SET bytes = bytes - ?", (size,))
        return int(size)

    def image_path(self, name: str) -> Path:
        return self.folder / KEPT / Path(name).name

    def get(self, number: int) -> dict[str, Any]:
        rows = self._rows("SELECT * FROM decisions WHERE id = ?", number) if 0 < number < 2**63 else []
        require(rows, f"{self.path}: has no decision {number}")
        return dict(rows[0])

    def label(self, number: int, marking: Marking, image: KeptImage | None, last_seen: int | None = None) -> None:
        """What the part really was. Its image is kept from now on, and no longer counts against the limit.

        `last_seen` is the number of the decision's latest mark that the marker knew of, or 0 for none. With None, the
        mark replaces any.
        """
        with self._writing():
            before = self._unchanged_since(number, last_seen)
            self._set_mark(before, marking, marking.who, timestamp(datetime.now(UTC)))
            if image:
                self._keep(number, image)

    def undo_mark(self, number: int, last_seen: int, who: str) -> None:
        """Put back what was said of the decision before its latest mark."""
        with self._writing():
            before = self._unchanged_since(number, last_seen)
            marks = self._rows("SELECT * FROM marks WHERE decision = ? ORDER BY id", number)
            undone = {mark["undoes"] for mark in marks}
            standing = [mark for mark in marks if mark["id"] not in undone and mark["undoes"] is None]
            require(standing, f"decision {number} has no mark to undo")
            *earlier, last = standing
            learned = self._rows("SELECT 1 FROM learned WHERE product = ? AND mark >= ?", before["product"], last["id"])
            require(
                earlier or not learned, "a model may have learned from this mark; mark the part the other way instead"
            )
            restored = (
                Marking(earlier[-1]["label"], earlier[-1]["kind"], earlier[-1]["who"]) if earlier else Marking(None)
            )
            self._set_mark(before, restored, who, earlier[-1]["time"] if earlier else None, undoes=last["id"])

    def _unchanged_since(self, number: int, last_seen: int | None) -> dict[str, Any]:
        row = self.get(number)
        if last_seen is not None and last_seen != (row["mark"] or 0):
            raise MarkConflict(f"decision {number} has been marked by somebody else meanwhile")
        return row

    def _set_mark(
        self,
        before: dict[str, Any],
        marking: Marking,
        who: str | None,
        marked_at: str | None,
        undoes: int | None = None,
    ) -> None:
        """`who` makes this change, and `marking.who` has said what the part is."""
        if before["image"]:
            counted = (marking.label is None) - (before["label"] is None)
            self._db.execute("UPDATE kept SET bytes = bytes + ?", (counted * before["image_bytes"],))
        values = before["id"], marking.label, marking.kind, who, timestamp(datetime.now(UTC)), undoes
        insert = "INSERT INTO marks (decision, label, kind, who, time, undoes) VALUES (?, ?, ?, ?, ?, ?)"
        mark = self._db.execute(insert, values).lastrowid
        self._db.execute(
            "UPDATE decisions SET label = ?, label_kind = ?, marked_by = ?, marked_at = ?, mark = ? WHERE id = ?",
            (*marking, marked_at, mark, before["id"]),
        )

    def marked_products(self) -> list[str]:
        return [product for (product,) in self._rows("SELECT DISTINCT product FROM decisions WHERE label IS NOT NULL")]

    def take_labelled(self, product: str) -> list[dict[str, Any]]:
        """The product's marked decisions, to be learned from. None of them can be unmarked afterwards."""
        with self._writing():
            self._db.execute("REPLACE INTO learned SELECT ?, coalesce(max(id), 0) FROM marks", (product,))
            query = "SELECT * FROM decisions WHERE label IS NOT NULL AND product = ? ORDER BY id"
            return [dict(row) for row in self._rows(query, product)]

    def note_alarm(
        self, number: int | None, product: str, cause: str, text: str, started: str, ended: str | None
    ) -> int | None:
        """Write a new alarm, or the one of that number again. Returns its number."""
        with self._writing():
            values = number, product, cause, text, started, ended
            return self._db.execute("REPLACE INTO alarms VALUES (?, ?, ?, ?, ?, ?)", values).lastrowid

    def end_alarms(self) -> None:
        """No alarm outlasts the process that raised it."""
        with self._writing():
            self._db.execute("UPDATE alarms SET ended = ? WHERE ended IS NULL", (timestamp(datetime.now(UTC)),))

    def latest(self, count: int) -> list[dict[str, Any]]:
        return [dict(row) for row in self._rows("SELECT * FROM decisions ORDER BY id DESC LIMIT ?", count)]

    def stamps(self) -> dict[str, Stamp]:
        return {path: Stamp(*stamp) for path, *stamp in self._rows("SELECT path, size, modified FROM files")}

    def watched(self, path: str) -> bool:
        return bool(self._rows("SELECT id FROM files WHERE path = ?", path))

    def decision_on(self, path: str) -> dict[str, Any]:
        """The latest on that watched file."""
        return self.get(self._rows("SELECT id FROM files WHERE path = ?", path)[0][0])

    def restamp(self, path: str, stamp: Stamp, sha256: str) -> None:
        """The file has changed, and the frame in it has not."""
        with self._writing():
            self._db.execute("UPDATE files SET size = ?, modified = ? WHERE path = ?", (*stamp, path))
            self._db.execute(
                "UPDATE decisions SET sha256 = ? WHERE id = (SELECT id FROM files WHERE path = ?)", (sha256, path)
            )
