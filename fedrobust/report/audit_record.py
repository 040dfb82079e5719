"""audit.json: all that an audit found, from which its report and its dashboard pages are made."""

from pathlib import Path
from typing import Any, Literal

from fedrobust.core.errors import require
from fedrobust.core.files import read_versioned
from fedrobust.core.folder import settle
from fedrobust.core.schema import Record, validate

AUDIT_FILE = "audit.json"
FORMAT_VERSION = 1


class Source(Record):
    name: str
    model: str
    weights: Path | None


class AuditRecord(Record):
    format_version: int = FORMAT_VERSION
    kind: Literal["detector", "classifier"]
    models: list[Source]
    data: Path | None
    size: tuple[int, int] | None
    settings: dict[str, Any]
    notes: list[str]
    warnings: list[str]
    tables: dict[str, list[dict[str, Any]]]
    columns: dict[str, list[str]]  # of each table, in order
    pictures: list[dict[str, Any]]


def read_audit(folder: Path) -> AuditRecord:
    settle(folder)
    require((folder / AUDIT_FILE).exists(), f"{folder}: holds no {AUDIT_FILE}, so it is not the output of an audit")
    return validate(AuditRecord, read_versioned(folder / AUDIT_FILE, FORMAT_VERSION), folder / AUDIT_FILE)
