"""The two messages that frame a round of a lasting federation. Those between them are the simulation's."""

from datetime import datetime
from typing import Self

from flwr.app import ConfigRecord, RecordDict
from pydantic import Field

from fedrobust.core.limits import MAX_SITES
from fedrobust.core.schema import Record

GATE = "gate"  # in a site's receipt for a model
LATEST_VERSION = "latest-version"  # in the answer of a site that is past the round that it is called to
# In that of a site which trains weights: the last round in which its labels changed, and in which it took one back.
CHANGED_IN = "changed-in"
CORRECTED_IN = "corrected-in"
MOST_VERSIONS = 10**6
_RECORD = "round"


class About(Record):
    """The round, the site's place in it, and at its end the sites that the model holds.

    Attributes:
        asked: When the round was asked for, which tells it from another that was given the same `version`.
    """

    version: int = Field(ge=1, lt=MOST_VERSIONS)
    asked: datetime | None = None
    number: int = Field(ge=0, lt=MAX_SITES)
    enrolled: int = Field(ge=1, le=MAX_SITES)
    holds: list[str] = Field(default_factory=list, max_length=MAX_SITES)

    def beside(self, content: RecordDict) -> RecordDict:
        return RecordDict({**content, _RECORD: ConfigRecord({_RECORD: self.model_dump_json()})})

    @classmethod
    def within(cls, content: RecordDict) -> Self:
        return cls.model_validate_json(str(content.config_records[_RECORD][_RECORD]))


def job_name(version: int) -> str:
    return f"round_{version}"
