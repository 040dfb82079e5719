"""All that a coordinator must remember. The operator's commands change this folder, and the running process follows."""

import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Literal

from filelock import FileLock
from pydantic import Field

from fedrobust.config.files import Settings
from fedrobust.core.errors import FedRobustError, require, unknown
from fedrobust.core.hashing import digest
from fedrobust.core.schema import Record
from fedrobust.core.stored import Stored, now
from fedrobust.federation.stored_updates import Releases, Uploads
from fedrobust.service import keys
from fedrobust.service.invitation import Invitation, host_and_port, site_name

SETUP_FILE = "coordinator.json"
RECEIVED_FILE = "received.jsonl"
_INVITATION_LASTS = timedelta(days=30)


class Setup(Stored):
    address: str
    settings: Settings


class Member(Record):
    """A site that was invited. It has a `key` while it is in, and a `token` while an invitation is open (its hash)."""

    state: Literal["invited", "member", "left", "removed"]
    since: datetime
    key: str = ""
    token: str = ""
    expires: datetime | None = None


class Members(Stored):
    sites: dict[str, Member] = Field(default_factory=dict)


class Connected(Stored):
    sites: list[str]


class Round(Stored):
    """One round, whose number is the version of the model that it makes.

    Attributes:
        continued_as: The round that took its place, since sites already had a version of this number.
        is_renumbered: It is such a round itself.
        trained_since: The round in which its weights started from zero, if a later one may go on from them.
        trained_on: For each site that has trained them, the round in which its labels had then last changed.
    """

    format_version: int = 2
    number: int
    continued_as: int | None = None
    is_renumbered: bool = False
    asked: datetime
    state: Literal["open", "done", "failed"] = "open"
    error: str = ""
    terms: str = ""
    sites: list[str] = Field(default_factory=list)  # in the order of their numbers
    keys: dict[str, str] = Field(default_factory=dict)  # their hashes, as a name can pass to another key
    images: float | None = None  # under privacy, with noise
    trained_since: int | None = None
    trained_on: dict[str, int] = Field(default_factory=dict)
    for_all: bool = True
    holds: list[str] = Field(default_factory=list)
    sent: dict[str, str] = Field(default_factory=dict)  # what each site that got the model said of it
    offline: list[str] = Field(default_factory=list)
    failures: dict[str, str] = Field(default_factory=dict)
    notes: list[str] = Field(default_factory=list)
    figures: list[dict[str, object]] = Field(default_factory=list)

    def gone(self, members: Mapping[str, bytes], among: Iterable[str]) -> list[str]:
        """Those of its sites that are no members any more."""
        return [name for name in among if self.keys[name] != digest(members.get(name))]


@dataclass(frozen=True)
class CoordinatorFolder:
    path: Path

    def setup(self) -> Setup:
        require((self.path / SETUP_FILE).exists(), f"{self.path}: holds no coordinator; 'coordinator start' makes one")
        return Setup.read(self.path / SETUP_FILE)

    def set_up(self, setup: Setup) -> None:
        """Store the setup. Another address needs another certificate, which members would not trust."""
        old = self.setup().address if (self.path / SETUP_FILE).exists() else None
        if old != setup.address:
            require(not self.members(), f"--address: the members of {self.path} know it as {old}; keep that")
            keys.write_certificate(self.path, host_and_port(setup.address)[0])
        setup.write(self.path / SETUP_FILE)
        for name, site in self.sites().items():
            if old != setup.address and site.token:
                self.invite(name)

    def rename_terms(self, old: str, new: str) -> None:
        """Let what was stored under one digest of the terms count under another. It can be cut off, and done again."""
        self.uploads(new).take_over(old)
        for record in self.rounds():
            if record.terms == old:
                self.save(record, terms=new)

    def sites(self) -> dict[str, Member]:
        path = self.path / "sites.json"
        return Members.read(path).sites if path.exists() else {}

    def members(self) -> dict[str, bytes]:
        """Their public keys, in the order of their names."""
        return {name: site.key.encode() for name, site in sorted(self.sites().items()) if site.key}

    @contextmanager
    def _changing(self) -> Iterator[dict[str, Member]]:
        self.setup()
        with FileLock(self.path / ".lock"):
            sites = dict(self.sites())
            yield sites
            Members(sites=sites).write(self.path / "sites.json")

    def invitation(self, name: str) -> Path:
        return self.path / "invitations" / f"{name}.json"

    def invite(self, name: str) -> Path:
        """Write an invitation. A member stays in under its old key, until it has used the new one."""
        setup = self.setup()
        token = secrets.token_urlsafe(32)
        with self._changing() as sites:
            twin = next((other for other in sites if other.casefold() == site_name(name).casefold()), site_name(name))
            require(twin == name, f"the site {name!r} is spelt {twin!r} here; use one spelling")
            known = sites[name] if name in sites and sites[name].key else Member(state="invited", since=now())
            sites[name] = known.model_copy(update={"token": digest(token), "expires": now() + _INVITATION_LASTS})
            certificate = (self.path / keys.CERTIFICATE_FILE).read_text()
            offered = Invitation(
                site=name, address=setup.address, certificate=certificate, token=token, settings=setup.settings
            )
            offered.write(self.invitation(name))
            self.invitation(name).chmod(0o600)
        return self.invitation(name)

    def enrol(self, token: str, key: bytes) -> str:
        """Admit a site, and return its name. One that was cut off while it joined may ask again, with the same key."""
        with self._changing() as sites:
            name = next((name for name, site in sites.items() if site.token == digest(token)), None)
            holder = next((name for name, site in sites.items() if site.key == key.decode()), None)
            if holder and not name:
                return holder
            if not name:
                raise FedRobustError("this invitation has been used or withdrawn, or is not one of its own")
            require(holder in (None, name), "this key is another site's")
            require(now() < (sites[name].expires or now()), "this invitation has expired; ask for a new one")
            if not holder:
                self._forget(name)
            sites[name] = Member(state="member", since=now(), key=key.decode())
        self.invitation(name).unlink(missing_ok=True)
        return name

    def remove(self, name: str, state: Literal["left", "removed"]) -> None:
        """Take a site out. Its uploads go at once, and so does the shared model, if that holds any of them."""
        with self._changing() as sites:
            require(name in sites, f"{self.path}: {unknown('site', name, sites)}")
            sites[name] = Member(state=state, since=now())
        self.invitation(name).unlink(missing_ok=True)
        self.forget_former_members()

    def forget_former_members(self) -> None:
        members = self.members()
        last = self.last_round()
        latest = self.latest_version()
        for name in self.sites().keys() - members.keys():
            self._forget(name)
        if last and (last.state != "open" or last.gone(members, last.sites)):
            shutil.rmtree(self.path / "journal", ignore_errors=True)
        if latest and latest.gone(members, latest.holds):
            shutil.rmtree(self.path / "model", ignore_errors=True)

    def uploads(self, terms: str) -> Uploads:
        return Uploads(self.path / "uploads", terms)

    def releases(self, features: str) -> Releases:
        return Releases(self.path / "releases", features)

    def _forget(self, name: str) -> None:
        self.uploads("").forget(name)
        self.releases("").forget(name)

    def rounds(self) -> list[Round]:
        return [Round.read(path) for path in sorted(self.path.glob("rounds/[0-9]*.json"))]

    def last_round(self) -> Round | None:
        last = max(self.path.glob("rounds/[0-9]*.json"), default=None)
        return Round.read(last) if last else None

    def latest_version(self) -> Round | None:
        return next((each for each in reversed(self.rounds()) if each.state == "done" and each.for_all), None)

    def round_file(self, number: int) -> Path:
        return self.path / "rounds" / f"{number:06}.json"

    def save(self, record: Round, **changes: object) -> Round:
        return record.model_copy(update=changes).write(self.round_file(record.number))

    def ask_for_round(self) -> Round:
        """A new round, or the one that is still open."""
        with FileLock(self.path / ".lock"):
            last = self.last_round()
            if last and last.state == "open":
                return last
            return self.save(Round(number=last.number + 1 if last else 1, asked=now()))

    def renumber(self, record: Round, number: int, why: str) -> None:
        """End an open round, and open one of a higher number in its place."""
        with FileLock(self.path / ".lock"):
            self.save(Round(number=number, asked=now(), is_renumbered=True))
            self.save(record, state="failed", error=why, continued_as=number)
