"""The list of every message that a site has sent, or that a coordinator has received."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.app import Array, Message, RecordDict
from pydantic import ValidationError

from fedrobust.core.schema import Record
from fedrobust.core.stored import Stored, now
from fedrobust.core.text import one_line

_SHOWN = 300  # characters of any text that a stranger chose
_MOST_FIELDS = 32  # that are listed one by one; an honest message has a few
_KINDS = {
    "query.prepare": "the answer to a call to get ready",
    "train": "an update",
    "evaluate": "an update for the threshold",
    "query.finish": "the receipt for a model",
}
_MEANINGS = {
    "bank": "features of single patches of good images",
    "release": "a sum over images, a lesson, or a change to weights",
    "scores": "the scores of held-out good images",
    "groups": "which of those images show one part",
    "num-examples": "the number of good images",
    "suspect-share": "the share of good images that the check of labels left out",
    "gate": "what the gate decided",
    "latest-version": "the last version that the site has had",
    "changed-in": "the last round in which the site's photos or labels changed",
    "corrected-in": "the last round in which the site took back a label",
    "others": "all further fields",
    "error": "why there is no answer",
    "public-key": "the site's public key",
    "token": "the invitation's token",
}


class MessageField(Record):
    name: str
    form: str  # an array's type and shape, or a short value itself
    size: int
    sha256: str

    @classmethod
    def of(cls, name: str, content: bytes, form: str = "") -> "MessageField":
        return cls(
            name=one_line(name, _SHOWN), form=form, size=len(content), sha256=hashlib.sha256(content).hexdigest()
        )

    def in_words(self, hashed: bool = True) -> str:
        meaning = _MEANINGS.get(self.name, "part of a secure sum")
        parts = (self.form, f"{self.size:,} bytes", f"SHA-256 {self.sha256[:16]}" if hashed else "")
        return f"  {self.name}, {meaning}: {', '.join(filter(None, parts))}"


def _field(name: str, value: object) -> MessageField:
    if isinstance(value, Array):
        return MessageField.of(name, value.data, one_line(f"{value.dtype} {list(value.shape)}", _SHOWN))
    items: list[Any] = value if isinstance(value, list) else [value]
    if all(isinstance(item, bytes) for item in items):
        return MessageField.of(name, b"".join(items))
    text = json.dumps(value, ensure_ascii=False, default=repr)
    return MessageField.of(name, text.encode(), one_line(text, _SHOWN))


def fields_of(content: RecordDict) -> list[MessageField]:
    """The message's fields by name. Past a limit, the rest are listed as one."""
    fields = [_field(name, value) for record in content.values() for name, value in record.items()]
    fields.sort(key=lambda field: field.name)
    if len(fields) <= _MOST_FIELDS:
        return fields
    rest = fields[_MOST_FIELDS:]
    hashes = "".join(field.sha256 for field in rest).encode()
    others = MessageField.of("others", hashes, f"{len(rest):,} fields")
    return [*fields[:_MOST_FIELDS], others.model_copy(update={"size": sum(field.size for field in rest)})]


class Entry(Stored):
    time: datetime
    party: str  # the coordinator's address, or the sender's name
    kind: str
    reply_to: str = ""  # Flower's id of the message that it answers
    fields: list[MessageField]

    def in_words(self) -> Iterator[str]:
        empty = "" if self.fields else ", with no content"
        yield f"{self.time:%Y-%m-%d %H:%M:%S} UTC, to {self.party}: {self.kind}{empty}"
        yield from (field.in_words() for field in self.fields)


def append(path: Path, party: str, kind: str, fields: list[MessageField], reply_to: str = "") -> None:
    """Add an entry, which is on the disk on return. Its line starts afresh, in case a kill cut off the one before."""
    entry = Entry(time=now(), party=party, kind=kind[:_SHOWN], reply_to=reply_to[:_SHOWN], fields=fields)
    with path.open("a", encoding="utf-8") as file:
        file.write("\n" + entry.model_dump_json())
        file.flush()
        os.fsync(file.fileno())


def append_reply(path: Path, party: str, kind: str, reply: Message) -> None:
    fields = [_field("error", reply.error.reason or "")] if reply.has_error() else fields_of(reply.content)
    append(path, party, kind, fields, reply.metadata.reply_to_message_id)


def entries(path: Path) -> Iterator[Entry]:
    """All entries. A line that was cut off is of a message that never left."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValidationError):
            yield Entry.model_validate_json(line)


def kind_of(message_type: str, version: int | None = None) -> str:
    kind = _KINDS.get(message_type, f"the answer to a message of the type {message_type!r:.60}")
    return f"round {version}: {kind}" if version else kind
