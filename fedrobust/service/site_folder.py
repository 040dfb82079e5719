"""All that a site must remember: what it accepted, the versions that it was sent, and its line's model."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.folder import claim, settle
from fedrobust.core.schema import Record
from fedrobust.detector.detector import Detector
from fedrobust.detector.loading import load_model
from fedrobust.detector.storage import MODEL_FILE, model_version
from fedrobust.federation.gate import GateResult
from fedrobust.line.promotion import promote
from fedrobust.line.record import RECORD_FILE
from fedrobust.service.invitation import Invitation
from fedrobust.service.stored import Stored

MEMBERSHIP_FILE, SENT_FILE = "site.json", "sent.jsonl"


class Membership(Stored):
    invitation: Invitation
    own: dict[str, Any]  # dotted keys of the config
    record: Path | None = None  # of its line
    joined: bool = False
    left: bool = False

    @property
    def config(self) -> Config:
        return self.invitation.config(self.own)

    @property
    def missing_record(self) -> str:
        missing = self.record and not (self.record / RECORD_FILE).exists()
        return f"--record: {self.record} holds no line's record, so no marks are read" if missing else ""


class Version(Record):
    """Number 0 is the site's model alone."""

    number: int
    time: datetime
    holds: list[str] = Field(default_factory=list)
    gate: GateResult | None = None
    error: str = ""
    model: str = ""  # the name that the line's record has for it, if it was taken


class Versions(Stored):
    sent: list[Version] = Field(default_factory=list)


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def refused(self) -> Path:
        return self.path / "refused"

    def membership(self) -> Membership:
        path = self.path / MEMBERSHIP_FILE
        require(path.exists(), f"{self.path}: holds no site; 'site start' makes one from an invitation")
        return Membership.read(path)

    def save(self, membership: Membership, **changes: object) -> Membership:
        return membership.model_copy(update=changes).write(self.path / MEMBERSHIP_FILE)

    def versions(self) -> list[Version]:
        return Versions.read(path).sent if (path := self.path / "versions.json").exists() else []

    def note(self, version: Version) -> None:
        others = [each for each in self.versions() if each.number != version.number]
        Versions(sent=sorted([*others, version], key=lambda each: each.number)).write(self.path / "versions.json")

    def on_the_line(self) -> Version | None:
        """None if there is no model, or one that 'feedback learn' or 'calibrate' made."""
        settle(self.model)
        name = (self.model / MODEL_FILE).exists() and model_version(self.model)
        return next((version for version in reversed(self.versions()) if version.model == name), None)

    def line_model(self) -> Detector | None:
        with suppress(FedRobustError):
            return load_model(self.model)
        return None

    def put_on_the_line(self, new: Detector) -> str:
        """Returns its name. The same model again adds no step to roll back."""
        with claim(self.model) as scratch:
            if not (old := self.line_model()):
                new.save(self.model)
            elif (old.model.key, old.threshold, old.features) != (new.model.key, new.threshold, new.features):
                promote(new, self.model, scratch)
            return model_version(self.model)
