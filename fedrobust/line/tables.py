"""The tables of a line's record, as each format version has added to them. docs/serving.md describes them."""

import sqlite3
from pathlib import Path

from fedrobust.core.errors import require

FORMAT_VERSION = 2
RECORD_FILE = "decisions.sqlite"
# The decisions that show a defect: by an operator's mark, or where there is none, by the model's word.
SHOWS_A_DEFECT = "coalesce(label, decision) = 'defective'"

_VERSION_1 = (
    """CREATE TABLE decisions (
        id INTEGER PRIMARY KEY, time TEXT NOT NULL, source TEXT NOT NULL, sha256 TEXT, decision TEXT NOT NULL,
        score REAL, threshold REAL, model TEXT NOT NULL, error TEXT, drift TEXT NOT NULL,
        label TEXT, image TEXT, image_bytes INTEGER)""",
    "CREATE INDEX evictable ON decisions (id, image_bytes) WHERE image IS NOT NULL AND label IS NULL",
    "CREATE TABLE files (path TEXT PRIMARY KEY, size INTEGER, modified INTEGER, id INTEGER NOT NULL)",
    "CREATE TABLE kept (bytes INTEGER NOT NULL)",
    "INSERT INTO kept VALUES (0)",
)
_COLUMNS_OF_VERSION_2 = {
    "product": "TEXT NOT NULL DEFAULT ''",
    "view_of": "TEXT",
    "width": "INTEGER",
    "height": "INTEGER",
    "boxes": "TEXT",
    "place": "INTEGER",
    "rejected_by": "TEXT",
    "kind": "TEXT",
    "mark": "INTEGER",
    "label_kind": "TEXT",
    "marked_by": "TEXT",
    "marked_at": "TEXT",
}
_VERSION_2 = (
    *(f"ALTER TABLE decisions ADD COLUMN {name} {kind}" for name, kind in _COLUMNS_OF_VERSION_2.items()),
    "CREATE INDEX by_time ON decisions (time, product, model, decision, view_of)",
    f"""CREATE INDEX defects ON decisions (time, product, model, label, decision, label_kind, kind, place, sha256)
        WHERE {SHOWS_A_DEFECT}""",
    "CREATE INDEX labelled ON decisions (id) WHERE label IS NOT NULL",
    """CREATE TABLE marks (
        id INTEGER PRIMARY KEY, decision INTEGER NOT NULL, label TEXT, kind TEXT, who TEXT, time TEXT,
        undoes INTEGER)""",
    "CREATE INDEX marks_by_decision ON marks (decision)",
    "INSERT INTO marks (decision, label) SELECT id, label FROM decisions WHERE label IS NOT NULL",
    "UPDATE decisions SET mark = (SELECT id FROM marks WHERE decision = decisions.id) WHERE label IS NOT NULL",
    "CREATE TABLE learned (product TEXT PRIMARY KEY, mark INTEGER NOT NULL)",
    "INSERT INTO learned SELECT '', coalesce(max(id), 0) FROM marks",
    """CREATE TABLE alarms (
        id INTEGER PRIMARY KEY, product TEXT NOT NULL, cause TEXT NOT NULL, text TEXT NOT NULL, started TEXT NOT NULL,
        ended TEXT)""",
)
_STEPS = (_VERSION_1, _VERSION_2)


def version_of(database: sqlite3.Connection, path: Path, may_be_new: bool = False) -> int:
    """The format version, or 0 for a file that is still empty. A later version, or a stranger's file, is refused."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    is_empty = not database.execute("SELECT * FROM sqlite_master").fetchall()
    require(version > 0 or (may_be_new and is_empty), f"{path}: has no format version, so fedrobust did not write it")
    require(
        version <= FORMAT_VERSION,
        f"{path}: has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade fedrobust",
    )
    return int(version)


def upgrade(database: sqlite3.Connection) -> None:
    """Bring the tables to this release's format, whole or not at all. Another process may be doing the same."""
    with database:
        database.execute("BEGIN IMMEDIATE")
        (version,) = database.execute("PRAGMA user_version").fetchone()
        for statement in (statement for step in _STEPS[version:] for statement in step):
            database.execute(statement)
        database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")


def view_as_latest(database: sqlite3.Connection) -> None:
    """Let a reader see the decisions of format 1 with all columns, and leave the file as it is."""
    added = ", ".join(f"{repr('') if name == 'product' else 'NULL'} AS {name}" for name in _COLUMNS_OF_VERSION_2)
    database.execute(f"CREATE TEMP VIEW decisions AS SELECT *, {added} FROM main.decisions")
