"""A line's decisions in SQLite, and the images that are kept with them. docs/serving.md describes the record."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from threading import RLock
from typing import Any, Literal, NamedTuple

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.files import atomic, flush, write_csv
from fedrobust.core.progress import log

FORMAT_VERSION = 1
RECORD_FILE = "decisions.sqlite"
KEPT = "kept"  # the folder of images
MODELS = "models"  # that of every model which has judged a part
Verdict = Literal["good", "defective", "error"]
GOOD: Verdict = "good"
DEFECTIVE: Verdict = "defective"
ERROR: Verdict = "error"

_ERROR_SHARE = 0.1  # of the room for images, which is all that error frames may take
_UNMARKED = "image IS NOT NULL AND label IS NULL"
_TABLES = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS decisions (
    id INTEGER PRIMARY KEY, time TEXT NOT NULL, source TEXT NOT NULL, sha256 TEXT, decision TEXT NOT NULL,
    score REAL, threshold REAL, model TEXT NOT NULL, error TEXT, drift TEXT NOT NULL,
    label TEXT, image TEXT, image_bytes INTEGER);
CREATE INDEX IF NOT EXISTS evictable ON decisions (id, image_bytes) WHERE image IS NOT NULL AND label IS NULL;
CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, size INTEGER, modified INTEGER, id INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS kept (bytes INTEGER NOT NULL);
INSERT INTO kept SELECT 0 WHERE NOT EXISTS (SELECT * FROM kept);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class RecordError(FedRobustError):
    """The record cannot be read or written, as when the disk is full."""


@dataclass(frozen=True)
class Decision:
    time: str
    source: str
    sha256: str | None
    decision: Verdict
    score: float | None
    threshold: float | None
    model: str
    error: str | None
    drift: str


COLUMNS = ("id", *(field.name for field in fields(Decision)), "label", "image")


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
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            empty = not self._db.execute("SELECT * FROM sqlite_master").fetchall()
            require(version or (create and empty), f"{self.path}: has no format version, so fedrobust did not write it")
            require(
                version <= FORMAT_VERSION,
                f"{self.path}: has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade fedrobust",
            )
            self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;" + _TABLES * empty)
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

    def label(self, number: int, label: Verdict, image: KeptImage | None) -> None:
        """What the part really was. Its image is kept from now on, and no longer counts against the limit."""
        with self._writing():
            before = self.get(number)
            if before["image"] and not before["label"]:
                self._db.execute("UPDATE kept SET bytes = bytes - ?", (before["image_bytes"],))
            self._db.execute("UPDATE decisions SET label = ? WHERE id = ?", (label, number))
            if image:
                self._keep(number, image)

    def labelled(self) -> list[dict[str, Any]]:
        return [dict(row) for row in self._rows("SELECT * FROM decisions WHERE label IS NOT NULL ORDER BY id")]

    def latest(self, count: int) -> list[dict[str, Any]]:
        return [dict(row) for row in self._rows("SELECT * FROM decisions ORDER BY id DESC LIMIT ?", count)]

    def unmarked(self, count: int) -> list[dict[str, Any]]:
        """The latest decisions whose image is kept, and that nobody has marked."""
        query = "SELECT * FROM decisions WHERE image IS NOT NULL AND label IS NULL AND decision != ? ORDER BY id DESC"
        return [dict(row) for row in self._rows(f"{query} LIMIT ?", ERROR, count)]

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

    def export(self, path: Path) -> int:
        """Returns the number of decisions."""
        ((last,),) = self._rows("SELECT count(*) FROM decisions")
        with self._errors_named():
            query = f"SELECT {', '.join(COLUMNS)} FROM decisions ORDER BY id LIMIT ?"
            write_csv(path, COLUMNS, self._db.execute(query, (last,)))
        return int(last)
