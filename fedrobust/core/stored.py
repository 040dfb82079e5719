"""Records that are kept as versioned JSON files."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from fedrobust.core.files import read_versioned, write_json
from fedrobust.core.schema import Record, validate


class Stored(Record):
    """A record in a file of its own, which is on the disk once `write` returns."""

    format_version: int = 1  # a subclass whose format has changed gives its own

    @classmethod
    def read(cls, path: Path) -> Self:
        return validate(cls, read_versioned(path, cls.model_fields["format_version"].default), path)

    def write(self, path: Path) -> Self:
        newest = type(self).model_fields["format_version"].default
        write_json(path, self.model_dump(mode="json") | {"format_version": newest}, durable=True)
        return self

    def changed(self, **changes: object) -> Self:
        return self.model_copy(update=changes)


def now() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)
