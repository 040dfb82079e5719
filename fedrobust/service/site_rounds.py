"""A site's part in a round: getting ready from the photos and marks that it has now, and taking the new version."""

import shutil
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from flwr.app import RecordDict

from fedrobust.config.keys import Config
from fedrobust.core.errors import require
from fedrobust.core.folder import FolderInUse
from fedrobust.core.progress import log
from fedrobust.core.stored import Stored, now
from fedrobust.data.intake import Intake
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment.discretion import gather_for, gather_ledgers
from fedrobust.deployment.readiness import log_findings, made_ready
from fedrobust.detector.label_check import Findings
from fedrobust.features.cache import ArrayCache
from fedrobust.features.store import FeatureStore
from fedrobust.federation.opening import open_site, site_of
from fedrobust.federation.site import Site
from fedrobust.line.marks import Mark, read_marks
from fedrobust.line.record import Record
from fedrobust.planning.assignment import make_plan
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.planning.plan import Plan
from fedrobust.planning.privacy import every_photo, spent_photos
from fedrobust.planning.sources import load_site
from fedrobust.plant.inputs import Inputs
from fedrobust.plant.labels import relabelled
from fedrobust.plant.source import FiledSite, Source
from fedrobust.plant.versions import inputs_with_marks, line_model, offer, with_marks
from fedrobust.privacy.ledger import Refusal
from fedrobust.service.exchange import About, job_name
from fedrobust.service.kept_marks import with_kept_marks
from fedrobust.service.site_folder import Membership, SiteFolder, Version
from fedrobust.transport import protocol

_CACHED_BYTES = 10e9
_OPEN_ROUND_FILE = "opened.json"


class RoundIsPast(Refusal):
    """The site has had a version of that number, or a higher one."""

    def __init__(self, number: int, latest: int) -> None:
        super().__init__(f"refuses round {number}, as it is past that; a site in a new folder starts afresh")
        self.latest = latest


def images_used(site: Site) -> str:
    good = len(site.photos) + len(site.accepted)
    text = f"the site has {good} good images, {len(site.held_out)} held-out ones and {len(site.defects)} defective ones"
    if not site.config.privacy:
        return text
    if not site.method.sends_of_good_photos:
        return (
            f"{text}, of which {sum(photo.sha256 not in site.spent for photo in site.defects)} are still to be released"
        )
    return f"{text}, of which {sum(photo.sha256 not in site.spent for photo in site.all_photos)} have budget left"


class _OpenRound(Stored):
    about: About
    filed: FiledSite


@dataclass(frozen=True)
class SiteRounds:
    """A site's rounds. `identity` names them in its ledger, which other federations may share."""

    folder: SiteFolder
    membership: Membership
    identity: str

    @cached_property
    def config(self) -> Config:
        return self.membership.config

    @cached_property
    def store(self) -> FeatureStore:
        spec = feature_spec(self.config, self._category, [])
        return open_store(self.config, spec, ArrayCache(self.folder.path / "cache"))

    @property
    def _category(self) -> str:
        (category,) = self.config.data.categories or [DEFAULT_CATEGORY]
        return category

    @property
    def _work(self) -> Path:
        return self.folder.path / "round"

    def _run(self, version: int) -> str:
        return f"{self.identity}_{version}"

    def open_round(self) -> _OpenRound | None:
        path = self._work / _OPEN_ROUND_FILE
        return _OpenRound.read(path) if path.exists() else None

    def open_version(self) -> int | None:
        opened = self.open_round()
        return opened.about.version if opened else None

    def abandon_round(self) -> None:
        (self._work / _OPEN_ROUND_FILE).unlink(missing_ok=True)
        shutil.rmtree(self._work, ignore_errors=True)

    # Getting ready

    def plan(self, number: int, enrolled: int) -> Plan:
        """The site as its folders have it, with their labels checked."""
        federated = self.config.federated.model_copy(update={"num_clients": enrolled})
        config = self.config.model_copy(update={"federated": federated})
        category, *others = load_site(config, self._work)
        require(not others, "data.categories: the site has several categories, and a federation takes one")
        plan = make_plan(config, category, number)
        gather_ledgers(plan)
        return made_ready(plan, self.store)

    def marks(self) -> list[Mark]:
        """Every mark that the site has read from its line's record, then or now."""
        return with_kept_marks(self.folder.path / "marks", self._marks_in_the_record())

    def _marks_in_the_record(self) -> list[Mark]:
        """Opposite marks on an image are named, and stop no round."""
        if not self.membership.record:
            return []
        if self.membership.missing_record:
            log.warning("%s", self.membership.missing_record)
            return []
        intake = Intake(must_not_fail=True)
        with closing(Record(self.membership.record)) as record:
            product = self._category if self._category in record.marked_products() else ""
            marks = read_marks(record, intake, product)
        for note in intake.notes:
            log.warning("%s", note)
        return marks

    def marked_site(self, plan: Plan) -> Site:
        """The site that answers in a round: its folders' photos under its marks, less those without budget."""
        filed = site_of(plan, plan.sites[0], self.store)
        if self.config.privacy:  # what the line's model has taken in depends on a gate, which has seen other photos
            inputs = with_marks(Inputs(), self.marks(), filed)
        else:
            inputs = inputs_with_marks(self.folder.model, line_model(self.folder.model), self.marks(), filed)
        inputs = inputs.mapped(lambda photo: photo.framed(filed.photos[0].framing))
        site = relabelled(filed, inputs.labels)
        gather_for(site.config, site.all_photos)
        return replace(site, spent=spent_photos(site.config, site.all_photos, every_photo(plan)))

    def warm_up(self) -> None:
        """Embed the images that the site has now, before any coordinator can time that."""
        self.marked_site(self.plan(0, self.config.federated.num_clients)).prepare()

    def prepare(self, about: About) -> None:
        """Get ready for a round. The same call again changes nothing, so a round keeps its first images."""
        opened = self.open_round()
        finished = max(self.folder.versions(), key=lambda version: version.number, default=None)
        is_finished = finished and (finished.number, finished.asked or about.asked) == (about.version, about.asked)
        if is_finished or (opened and opened.about == about):
            return
        latest = max(finished.number if finished else 0, opened.about.version if opened else 0)
        if about.version <= latest:
            raise RoundIsPast(about.version, latest)
        self._check_may_join(about)
        self.abandon_round()

        plan = self.plan(about.number, about.enrolled)
        log_findings(plan)
        site = self.marked_site(plan)
        log.info("round %d: %s", about.version, images_used(site))
        site.join(self._work / self._run(about.version)).prepare()
        if site.method.reports_changes:
            self.folder.note_taught(about.version, site.training_labels)
        filed = FiledSite.of(site_of(plan, plan.sites[0], self.store), plan.known_defects(plan.sites[0]))
        _OpenRound(about=about, filed=filed).write(self._work / _OPEN_ROUND_FILE)

    def _check_may_join(self, about: About) -> None:
        privacy = self.config.privacy
        if about.number >= about.enrolled:
            raise Refusal("refuses a number that is not one of the round's")
        if privacy and privacy.noise == "shared" and about.enrolled > self.config.federated.num_clients:
            raise Refusal("refuses to share its noise among more sites than the federated.num_clients of its terms")
        if privacy and privacy.ledger(self._work).entries(self._run(about.version)):
            raise Refusal(f"has already spent on round {about.version}")

    def site(self, job: str) -> Site:
        opened = self.open_round()
        if not opened or job != job_name(opened.about.version):
            raise Refusal("has not been made ready for this round")
        return replace(open_site(self._work, self._run(opened.about.version), opened.about.number), store=self.store)

    # Taking the version

    def finish(self, content: RecordDict) -> Version:
        """Keep the version that has arrived, and install it if the model's folder is free."""
        about = About.within(content)
        for version in self.folder.versions():
            if version.number == about.version:
                return self.install(version) if version.is_waiting else version
        site = self.site(job_name(about.version))
        opened = self.open_round()
        assert opened
        version = Version(number=about.version, time=now(), asked=about.asked, holds=about.holds, is_waiting=True)
        try:
            received = site.receive(protocol.read_published(content, site.method))
            self.folder.keep_offer(version.number, Source.of(opened.filed, received))
        except Exception as error:
            version = self._failed(version, error)
        self.folder.note(version)
        self.abandon_round()
        return self.install(version) if version.is_waiting else version

    def waiting_version(self) -> Version | None:
        """The latest version, if it has arrived and has not been tried yet."""
        versions = self.folder.versions()
        return versions[-1] if versions and versions[-1].is_waiting else None

    def install(self, version: Version) -> Version:
        """Try a waiting version at the gate. It goes on waiting while the model's folder is in use."""
        try:
            version = self.take(version)
            log.info("version %d is %s", version.number, version.outcome)
        except FolderInUse:
            return version
        except Exception as error:  # a model can be made to fail on chosen images, so the cause stays here
            version = self.folder.note(self._failed(version, error))
        self.store.cache.trim(_CACHED_BYTES)
        return version

    def take(self, version: Version, overrule: bool = False) -> Version:
        """Offer a version that the site has kept to its line, and note what came of that."""
        folder = self.folder
        source = Source.read(folder.offer_of(version.number))
        earlier = [each.model for each in folder.versions() if each.model]
        outcome = offer(folder.model, source, self.store, self.marks, earlier, overrule)
        good = (*source.filed.good, *source.filed.held_out)
        for finding in Findings(tuple(photo for photo in good if photo.sha256 in outcome.model.suspects)).notes():
            log.warning("%s", finding)
        if outcome.alone:
            folder.note(Version(number=0, time=now(), model=outcome.alone))
        shutil.rmtree(folder.refused, ignore_errors=True)
        if not outcome.installed:
            outcome.model.save(folder.refused)
        changes = {"is_waiting": False, "gate": outcome.gate, "error": "", "model": outcome.installed}
        return folder.note(version.model_copy(update=changes))

    @staticmethod
    def _failed(version: Version, error: Exception) -> Version:
        cause = str(error) or repr(error)
        log.error("version %d could not be installed: %s", version.number, cause)
        return version.model_copy(update={"is_waiting": False, "error": cause})
