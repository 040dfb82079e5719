"""Looks back through a line's record. It never writes, and never holds up a decision."""

import math
import os
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, Literal

from fedrobust.core.errors import require
from fedrobust.line.record import COLUMNS, PLACES, RecordError, Verdict, timestamp
from fedrobust.line.tables import FORMAT_VERSION, RECORD_FILE, SHOWS_A_DEFECT, version_of, view_as_latest

BORDERLINE = 0.9  # of the threshold
Row = dict[str, Any]
Queue = Literal["rejected", "borderline", "passed"]

_QUEUES = {
    "rejected": "decision = 'defective'",
    "borderline": f"decision = 'good' AND score >= {BORDERLINE} * threshold",
    "passed": f"decision = 'good' AND score < {BORDERLINE} * threshold",
}
_TO_REVIEW = "image IS NOT NULL AND label IS NULL"
_COUNTS = (
    "count(*) AS parts, count(*) FILTER (WHERE decision = 'defective') AS rejected, "
    "count(*) FILTER (WHERE decision = 'error') AS errors"
)
_ROWS_AT_ONCE = 2000
_MOST_PERIODS = 72
_MOST_KINDS = 12
_PERIODS = [timedelta(minutes=minutes) for minutes in (1, 5, 15, 60, 4 * 60, 24 * 60, 7 * 24 * 60)]


@dataclass(frozen=True)
class Search:
    """Which decisions are wanted. A time with no zone is local.

    Attributes:
        source: Any part of the serial number or the file's name.
        model: The start of a model's id.
    """

    source: str = ""
    since: datetime | None = None
    until: datetime | None = None
    decision: Verdict | None = None
    model: str = ""
    product: str | None = None

    def where(self) -> tuple[str, list[object]]:
        """The condition in SQL, and its values."""
        literal = self.source.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_")
        conditions = {
            "source LIKE ? ESCAPE '\\'": f"%{literal}%" if self.source else None,
            "time >= ?": self.since and timestamp(self.since),
            "time < ?": self.until and timestamp(self.until),
            "decision = ?": self.decision,
            "instr(model, ?) = 1": self.model or None,
            "product = ?": self.product,
        }
        given = {condition: value for condition, value in conditions.items() if value is not None}
        return " AND ".join(given) or "TRUE", list(given.values())


class History:
    """One connection to the record, for one thread."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / RECORD_FILE
        require(self.path.is_file(), f"{folder}: holds no {RECORD_FILE}; 'serve' and 'watch' write one")
        # SQLite would have to make files beside a record, unless it is told that nobody can be writing.
        is_archived = not os.access(folder, os.W_OK) and not Path(f"{self.path}-wal").exists()
        address = f"{self.path.absolute().as_uri()}?mode=ro&immutable={int(is_archived)}"
        try:
            self._db = sqlite3.connect(address, timeout=30, check_same_thread=False, uri=True)
            self._db.row_factory = sqlite3.Row
            if version_of(self._db, self.path) < FORMAT_VERSION:
                view_as_latest(self._db)
        except sqlite3.Error as error:
            raise RecordError(f"{self.path}: {error}") from error

    def close(self) -> None:
        self._db.close()

    def _rows(self, query: str, *values: object) -> list[Row]:
        try:
            return [dict(row) for row in self._db.execute(query, values)]
        except sqlite3.Error as error:
            raise RecordError(f"{self.path}: {error}") from error

    # Decisions

    def newest(self, search: Search, count: int, before: int | None = None) -> list[Row]:
        """Up to `count` decisions, the newest first, with lower numbers than `before`."""
        where, values = search.where()
        query = f"SELECT * FROM decisions NOT INDEXED WHERE {where} AND id < ? ORDER BY id DESC LIMIT ?"
        return self._rows(query, *values, before or math.inf, count)

    def export(self, search: Search) -> Iterator[list[object]]:
        """The `COLUMNS` of the decisions so far, the oldest first. They are read a few at a time."""
        where, values = search.where()
        (newest,) = self._rows("SELECT max(id) AS id FROM decisions")
        query = f"SELECT * FROM decisions NOT INDEXED WHERE {where} AND id > ? AND id <= ? ORDER BY id LIMIT ?"
        last = 0
        while rows := self._rows(query, *values, last, newest["id"], _ROWS_AT_ONCE):
            yield from ([row[name] for name in COLUMNS] for row in rows)
            last = rows[-1]["id"]

    def counts(self, since: datetime, after: int, up_to: int) -> Row:
        """The parts, rejects and errors from that time on, among the decisions from `after` to `up_to`."""
        by_number = "NOT INDEXED" if after else ""
        query = f"SELECT {_COUNTS} FROM decisions {by_number} WHERE time >= ? AND id > ? AND {'+' * (not after)}id <= ?"
        return self._rows(f"{query} AND view_of IS NULL", timestamp(since), after, up_to)[0]

    def alarms(self, count: int) -> list[Row]:
        return self._rows("SELECT * FROM alarms ORDER BY id DESC LIMIT ?", count)

    # Review

    def waiting(self) -> dict[str, int]:
        """How many unmarked frames each queue holds."""
        counts = ", ".join(f"count(*) FILTER (WHERE {condition}) AS {name}" for name, condition in _QUEUES.items())
        return self._rows(f"SELECT {counts} FROM decisions WHERE {_TO_REVIEW}")[0]

    def next_to_review(self, queue: Queue, before: int | None) -> int | None:
        """The newest unmarked decision of that queue below `before`, or else the newest of all but that one."""
        query = (
            f"SELECT id FROM decisions WHERE {_TO_REVIEW} AND {_QUEUES[queue]} AND id {{}} ? ORDER BY id DESC LIMIT 1"
        )
        found = self._rows(query.format("<"), before or math.inf) or self._rows(query.format(">"), before or 0)
        return int(found[0]["id"]) if found else None

    def marks_of(self, number: int) -> list[Row]:
        return self._rows("SELECT * FROM marks WHERE decision = ? ORDER BY id", number)

    def marked_kinds(self, product: str) -> list[str]:
        """The kinds that operators have given, in the order of their first use, so that each keeps its key."""
        query = (
            "SELECT marks.kind FROM marks JOIN decisions ON decisions.id = marks.decision "
            "WHERE marks.kind != '' AND product = ? GROUP BY marks.kind ORDER BY min(marks.id) LIMIT ?"
        )
        return [row["kind"] for row in self._rows(query, product, _MOST_KINDS)]

    # Charts

    def _span(self, search: Search) -> tuple[datetime, datetime] | None:
        """The first and the last time of a decision within the search's times."""
        where, values = Search(since=search.since, until=search.until).where()
        ends = [
            self._rows(f"SELECT {end}(time) AS time FROM decisions WHERE {where}", *values) for end in ("min", "max")
        ]
        if not ends[0][0]["time"]:
            return None
        first, last = (datetime.fromisoformat(rows[0]["time"]) for rows in ends)
        return first, last

    def rates(self, search: Search) -> list[Row]:
        """The parts, rejects and errors in each of some equal periods. A part with several views counts once."""
        span = self._span(search)
        if not span:
            return []
        first, last = span
        period = next((each for each in _PERIODS if last - first < _MOST_PERIODS * each), None)
        period = period or timedelta(days=1 + (last - first).days // _MOST_PERIODS)
        midnight = first.astimezone().replace(hour=0, minute=0, second=0, microsecond=0).astimezone(UTC)
        start = midnight + (first - midnight) // period * period
        where, values = Search(model=search.model, product=search.product).where()
        counted = "TRUE" if search.product or search.model else "view_of IS NULL"
        query = f"SELECT {_COUNTS} FROM decisions WHERE time >= ? AND time < ? AND {where} AND {counted}"
        periods = []
        while start <= last:
            within = max(start, first), min(start + period, last + timedelta(milliseconds=1))
            (counts,) = self._rows(query, *map(timestamp, within), *values)
            periods.append({"start": timestamp(start), "minutes": period // timedelta(minutes=1)} | counts)
            start += period
        return periods

    def defects(self, search: Search) -> tuple[dict[str, int], list[int]]:
        """The frames with a defect by its kind, the commonest first, and by its place on a square grid."""
        where, values = Search(
            since=search.since, until=search.until, model=search.model, product=search.product
        ).where()
        query = (
            "SELECT coalesce(nullif(label_kind, ''), kind, '') AS name, place, count(*) AS count FROM decisions "
            f"WHERE {SHOWS_A_DEFECT} AND sha256 IS NOT NULL AND {where} GROUP BY name, place"
        )
        kinds = dict[str, int]()
        places = [0] * PLACES**2
        for row in self._rows(query, *values):
            kinds[row["name"]] = kinds.get(row["name"], 0) + row["count"]
            if row["place"] is not None:
                places[row["place"]] += row["count"]
        return dict(sorted(kinds.items(), key=lambda item: -item[1])), places
