"""A site's part in a round: getting ready from the images that it has now, and trying the new model at its gate."""

import shutil
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from flwr.app import RecordDict

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.notes import NoteType
from fedrobust.core.progress import log
from fedrobust.data.images import Photo
from fedrobust.data.intake import Intake
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment.discretion import gather_ledgers, with_images_embedded
from fedrobust.detector.label_check import Findings
from fedrobust.features.cache import ArrayCache
from fedrobust.features.store import FeatureStore
from fedrobust.federation.gate import GateResult, going_alone, try_at_gate
from fedrobust.federation.opening import open_site, site_of
from fedrobust.federation.site import Site
from fedrobust.line.marks import contribute_marked
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.planning.labels import with_labels_checked
from fedrobust.planning.plan import Plan
from fedrobust.planning.privacy import within_budget
from fedrobust.planning.sources import load_site
from fedrobust.privacy.ledger import Refusal
from fedrobust.service.exchange import About, job_name
from fedrobust.service.site_folder import Membership, SiteFolder, Version
from fedrobust.service.stored import Stored, now
from fedrobust.transport import protocol

_CACHED_BYTES = 10e9


def images_used(plan: Plan) -> str:
    (site,) = plan.sites
    counts = (
        f"{len(site.photos)} good images, {len(site.held_out)} held-out ones and {len(site.teaching)} defective ones"
    )
    return f"the site has {counts}" + f", of which {len(site.spending)} have budget left" * bool(plan.config.privacy)


class _OpenRound(Stored):
    about: About
    defects: list[Photo]  # for the gate


@dataclass(frozen=True)
class SiteRounds:
    """`identity` names the site's runs in its ledger, which other federations may share."""

    folder: SiteFolder
    membership: Membership
    identity: str

    @cached_property
    def config(self) -> Config:
        return self.membership.config

    @cached_property
    def store(self) -> FeatureStore:
        (category,) = self.config.data.categories or [DEFAULT_CATEGORY]
        return open_store(self.config, feature_spec(self.config, category, []), ArrayCache(self.folder.path / "cache"))

    @property
    def _work(self) -> Path:
        return self.folder.path / "round"

    def open_round(self) -> _OpenRound | None:
        return _OpenRound.read(path) if (path := self._work / "round.json").exists() else None

    def open_version(self) -> int | None:
        opened = self.open_round()
        return opened.about.version if opened else None

    def abandon_round(self) -> None:
        (self._work / "round.json").unlink(missing_ok=True)
        shutil.rmtree(self._work, ignore_errors=True)

    def plan(self, number: int, enrolled: int) -> Plan:
        config = self.config
        config = config.model_copy(update={"federated": config.federated.model_copy(update={"num_clients": enrolled})})
        category, *others = load_site(config, self._work)
        require(not others, "data.categories: the site has several categories, and a federation takes one")
        plan = make_plan(config, category, number)
        gather_ledgers(plan)
        return with_labels_checked(with_images_embedded(within_budget(plan), self.store), self.store)

    def warm_up(self) -> None:
        """Embed the images that the site has now, before any coordinator can time that."""
        plan = self.plan(0, self.config.federated.num_clients)
        site_of(plan, plan.sites[0], self.store).prepare()

    def take_in_marks(self) -> None:
        if note := self.membership.missing_record:
            log.warning("%s", note)
        elif self.membership.record and self.config.data.root:
            line = self.folder.line_model()
            intake = Intake(must_not_fail=bool(self.config.privacy))
            in_bank = line.trained_on if line else ()
            copied = contribute_marked(self.membership.record, in_bank, self.config.data.root, intake)
            for note in dict.fromkeys(intake.notes):
                log.warning("%s", note)
            log.info("%d more images that operators marked are now among the site's", copied)

    def _run(self, version: int) -> str:
        return f"{self.identity}_{version}"

    def prepare(self, about: About) -> None:
        """The same call again changes nothing, so a round keeps the images that it began with."""
        opened, privacy = self.open_round(), self.config.privacy
        finished = max((version.number for version in self.folder.versions()), default=0)
        if about.version == finished or (opened and opened.about == about):
            return
        if about.version <= max(finished, opened.about.version if opened else 0):
            raise Refusal(f"refuses round {about.version}, as it is past that; a site in a new folder starts afresh")
        if about.number >= about.enrolled:
            raise Refusal("refuses a number that is not one of the round's")
        if privacy and privacy.noise == "shared" and about.enrolled > self.config.federated.num_clients:
            raise Refusal("refuses to share its noise among more sites than the federated.num_clients of its terms")
        if privacy and privacy.ledger(self._work).entries(self._run(about.version)):
            raise Refusal(f"has already spent on round {about.version}")
        self.abandon_round()
        self.take_in_marks()
        plan = self.plan(about.number, about.enrolled)
        for note in (note for note in plan.notes if note.type != NoteType.LESSONS):
            log.warning("%s", note)
        for finding in plan.sites[0].findings.notes():
            log.warning("%s", finding)
        log.info("round %d: %s", about.version, images_used(plan))
        site_of(plan, plan.sites[0], self.store).join(self._work / self._run(about.version)).prepare()
        _OpenRound(about=about, defects=plan.known_defects(plan.sites[0])).write(self._work / "round.json")

    def site(self, job: str) -> Site:
        if not (opened := self.open_round()) or job != job_name(opened.about.version):
            raise Refusal("has not been made ready for this round")
        return replace(open_site(self._work, self._run(opened.about.version), opened.about.number), store=self.store)

    def finish(self, content: RecordDict) -> Version:
        about = About.within(content)
        if known := [version for version in self.folder.versions() if version.number == about.version]:
            return known[0]
        site, opened = self.site(job_name(about.version)), self.open_round()
        assert opened
        try:
            gate, model = self._install(site, content, opened.defects)
            version = Version(number=about.version, time=now(), holds=about.holds, gate=gate, model=model)
            log.info("version %d is %s", about.version, gate)
        except Exception as error:  # a model can be made to fail on chosen images, so the cause stays here
            version = Version(number=about.version, time=now(), error=str(error) or repr(error))
            log.error("version %d could not be installed: %s", about.version, version.error)
        self.folder.note(version)
        self.abandon_round()
        self.store.cache.trim(_CACHED_BYTES)
        return version

    def _install(self, site: Site, content: RecordDict, defects: list[Photo]) -> tuple[GateResult, str]:
        folder, line = self.folder, self.folder.line_model()
        if not line or line.features != self.store.spec:
            line = site.for_the_line(going_alone(site))
            folder.note(Version(number=0, time=now(), model=folder.put_on_the_line(line)))
        new = site.for_the_line(site.install(protocol.read_published(content, site.kind)))
        under_lessons = [photo for photo in (*site.photos, *site.held_out) if photo.sha256 in new.suspects]
        for finding in Findings(tuple(under_lessons)).notes():
            log.warning("%s", finding)
        gate = try_at_gate(site, line, new, defects)
        shutil.rmtree(folder.refused, ignore_errors=True)
        if gate.objection:
            new.save(folder.refused)
        return gate, "" if gate.objection else folder.put_on_the_line(new)
