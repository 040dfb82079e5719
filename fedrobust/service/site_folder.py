"""All that a site must remember: what it accepted, the versions that it was sent, and its line's model."""

import shutil
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from pydantic import Field

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.schema import Record
from fedrobust.core.stored import Stored
from fedrobust.line.tables import RECORD_FILE
from fedrobust.plant.folder import ModelFolder
from fedrobust.plant.gate import GateResult
from fedrobust.plant.source import Source
from fedrobust.service.invitation import Invitation

MEMBERSHIP_FILE = "site.json"
SENT_FILE = "sent.jsonl"


class Membership(Stored):
    """The terms that a site has accepted, with its `own` dotted keys and the folder of its line's `record`."""

    invitation: Invitation
    own: dict[str, Any]
    record: Path | None = None
    joined: bool = False
    left: bool = False

    @property
    def config(self) -> Config:
        return self.invitation.config(self.own)

    @property
    def missing_record(self) -> str:
        is_missing = self.record and not (self.record / RECORD_FILE).exists()
        return f"--record: {self.record} holds no line's record, so no marks are read" if is_missing else ""


class Version(Record):
    """What became of one version at the site. Number 0 is the site's model alone.

    Attributes:
        asked: When the coordinator was asked for its round.
        is_waiting: It has arrived, and the model's folder has been in use since.
        model: The id of the site's model for it, if that was taken.
    """

    number: int
    time: datetime
    asked: datetime | None = None
    holds: list[str] = Field(default_factory=list)
    is_waiting: bool = False
    gate: GateResult | None = None
    error: str = ""
    model: str = ""

    @property
    def outcome(self) -> str:
        if self.is_waiting:
            return "waiting: the folder of the line's model is in use"
        return str(self.gate) if self.gate else f"could not be installed: {self.error}"


class Versions(Stored):
    format_version: int = 2
    sent: list[Version] = Field(default_factory=list)


class Taught(Stored):
    """The labels that the site last trained with, and the last rounds in which they changed and it took one back."""

    labels: list[str] = Field(default_factory=list)
    changed_in: int = 0
    corrected_in: int = 0


@dataclass(frozen=True)
class SiteFolder:
    path: Path

    @property
    def model(self) -> ModelFolder:
        return ModelFolder(self.path / "model")

    @property
    def refused(self) -> Path:
        """The site's model for the latest version, if that was not taken."""
        return self.path / "refused"

    def membership(self) -> Membership:
        path = self.path / MEMBERSHIP_FILE
        require(path.exists(), f"{self.path}: holds no site; 'site start' makes one from an invitation")
        return Membership.read(path)

    def save(self, membership: Membership, **changes: object) -> Membership:
        return membership.changed(**changes).write(self.path / MEMBERSHIP_FILE)

    def versions(self) -> list[Version]:
        path = self.path / "versions.json"
        return Versions.read(path).sent if path.exists() else []

    def note(self, version: Version) -> Version:
        others = [each for each in self.versions() if each.number != version.number]
        Versions(sent=sorted([*others, version], key=lambda each: each.number)).write(self.path / "versions.json")
        return version

    def taught(self) -> Taught:
        path = self.path / "taught.json"
        return Taught.read(path) if path.exists() else Taught()

    def note_taught(self, version: int, labels: set[str]) -> None:
        before = self.taught()
        if labels != set(before.labels):
            corrected_in = before.corrected_in if labels.issuperset(before.labels) else version
            Taught(labels=sorted(labels), changed_in=version, corrected_in=corrected_in).write(
                self.path / "taught.json"
            )

    def offer_of(self, number: int) -> Path:
        """Where a version is kept from its arrival until a later one has come."""
        return self.path / "offered" / str(number)

    def keep_offer(self, number: int, source: Source) -> None:
        source.write(self.offer_of(number))
        for other in self.offer_of(number).parent.iterdir():
            if other != self.offer_of(number):
                shutil.rmtree(other)

    def on_the_line(self) -> Version | None:
        """The version that the line's model was last made from, if it was made from one."""
        versions = {version.model: version for version in self.versions() if version.model}
        for step in reversed(self.model.history().steps):
            if step.model in versions or step.cause == "stored":
                return versions.get(step.model)
        return None
