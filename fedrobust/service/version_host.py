"""One round of a lasting federation, as its coordinator hosts it."""

from collections.abc import Mapping

from flwr.app import ConfigRecord, MetricRecord, RecordDict

from fedrobust.config.keys import Config
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest
from fedrobust.core.text import one_line
from fedrobust.detector.probes import with_probes
from fedrobust.detector.storage import MODEL_FILE, read_model
from fedrobust.features.store import FeatureStore
from fedrobust.federation.coordinator import Coordinator, Release
from fedrobust.federation.lasting import OFFLINE, LastingCoordinator, Standing, taking_part
from fedrobust.federation.publishing import as_detector
from fedrobust.federation.stored_updates import Journal, Trained
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.plan import Schedule
from fedrobust.round import Host, RoundLog, run_round
from fedrobust.service.coordinator_folder import CoordinatorFolder, Round
from fedrobust.service.exchange import CHANGED_IN, CORRECTED_IN, GATE, LATEST_VERSION, MOST_VERSIONS, About, job_name
from fedrobust.transport import protocol
from fedrobust.transport.grid import Answers, WatchedGrid

_MOST_SKIPPED = 1000  # versions in one round, or a member could use up all numbers at once
_MOST_RECEIPT = 300  # characters


class SitesAreAhead(FedRobustError):
    """Some sites have a version of this round's number, as after the coordinator was restored from a backup."""

    def __init__(self, latest: int) -> None:
        super().__init__(f"sites already have version {latest}")
        self.latest = latest


def check_still_members(folder: CoordinatorFolder, record: Round, names: list[str]) -> None:
    gone = record.gone(folder.members(), names)
    require(not gone, f"{', '.join(gone)} left while it ran, and no model may hold them; start another round")


class VersionHost(Host):
    """Makes the version that `record` describes. Its sites are numbered in the order of `record.sites`."""

    def __init__(
        self,
        folder: CoordinatorFolder,
        record: Round,
        config: Config,
        category: str,
        store: FeatureStore,
        grid: WatchedGrid,
    ) -> None:
        self._folder = folder
        self._record = record
        self._names = record.sites
        self._config = config
        self._category = category
        self._store = store
        self._notes = majority_notes(config, Schedule.of(config, list(range(len(self._names)))))
        self._changed_in: dict[str, int] = {}  # by site, the last round in which its labels changed
        self._holds: list[str] = []
        self.grid = grid
        self.job = job_name(record.number)
        self.sites = list(range(len(self._names)))
        self.timeout = config.federated.round_timeout

    def run(self) -> None:
        """Run the round, and record what came of it."""
        result = run_round(self)
        coordinator = result.coordinator
        assert isinstance(coordinator, LastingCoordinator)
        names = self._names
        release = result.release
        flagged = {site: f"was flagged and left out: {why}" for site, why in coordinator.roster.flagged.items()}
        failures = flagged | coordinator.roster.dropped | coordinator.absent | _as_failures(result.receipts)
        self._folder.save(
            self._record,
            state="done",
            holds=self._holds,
            sent={names[site]: _word_on_its_gate(reply) for site, reply in result.receipts.replies.items()},
            failures={names[site]: why for site, why in failures.items() if names[site] not in self._record.offline},
            notes=[*self._notes, *coordinator.notes, *filter(None, [release.withheld])],
            images=coordinator.noisy_images,
            trained_since=coordinator.trained_since(self._record.number, release),
            trained_on=self._trained_on(coordinator),
            for_all=not release.withheld,
            figures=result.log,
        )

    def _trained_on(self, coordinator: LastingCoordinator) -> dict[str, int]:
        """A site that was away for some of the round may have labels that the weights have yet to learn."""
        latest = self._folder.latest_version()
        before = latest.trained_on if latest and coordinator.start else {}
        away = {self._names[site] for site in coordinator.absent}
        return before | {name: version for name, version in self._changed_in.items() if version and name not in away}

    def _about(self, site: int, holds: list[str]) -> About:
        record = self._record
        return About(version=record.number, asked=record.asked, number=site, enrolled=len(self.sites), holds=holds)

    def calls_to_get_ready(self) -> Mapping[int, RecordDict]:
        online = [site for site in self.sites if self._names[site] not in self._record.offline]
        return {site: self._about(site, []).beside(RecordDict()) for site in online}

    def coordinator(self, ready: Answers) -> Coordinator:
        absent = {site: OFFLINE for site in self.sites if self._names[site] in self._record.offline}
        absent |= _as_failures(ready) | self._sites_ahead(ready)
        self._changed_in = {self._names[site]: _version_in(reply, CHANGED_IN) for site, reply in ready.replies.items()}
        uploads = self._folder.uploads(self._record.terms)
        causes = "".join(f". {self._names[site]} {why}" for site, why in absent.items())
        require(len(absent) < len(self.sites), f"no site is ready{causes}")
        members = self._folder.members()
        away = members.keys() - {self._names[site] for site in self.sites if site not in absent}
        try:
            taking_part(members, away, uploads, self._config.federated.min_clients)
        except FedRobustError as error:
            raise FedRobustError(f"{error}{causes}") from None
        return LastingCoordinator.of(
            self._config,
            self._store.shape,
            self._store.search,
            names=self._names,
            version=self._record.number,
            uploads=uploads,
            releases=self._folder.releases(digest(self._store.spec)),
            journal=Journal(self._folder.path / "journal" / str(self._record.number)),
            standing=self._standing(ready),
            absent=absent,
        )

    def _sites_ahead(self, ready: Answers) -> dict[int, str]:
        """The sites that are past this round. Raises `SitesAreAhead` if a higher number is worth a try."""
        number = self._record.number
        latest = {}
        for site, reply in ready.replies.items():
            claimed = _version_in(reply, LATEST_VERSION)
            if claimed >= number:
                latest[site] = claimed
        believable = [
            claimed for claimed in latest.values() if claimed < min(number + _MOST_SKIPPED, MOST_VERSIONS - 1)
        ]
        if believable and not self._record.is_renumbered:
            raise SitesAreAhead(max(believable))
        return {site: f"is past this round, at version {claimed}" for site, claimed in latest.items()}

    def _standing(self, ready: Answers) -> Standing:
        members = self._folder.members()
        latest = self._folder.latest_version()
        served = {name for each in self._folder.rounds() for name in each.sent if not each.gone(members, [name])}
        if not latest or latest.terms != self._record.terms or latest.gone(members, latest.holds):
            return Standing(served=served)
        return Standing(latest.images, served, self._trained(latest, ready))

    def _trained(self, latest: Round, ready: Answers) -> Trained | None:
        """The standing weights, unless they have learned a label that a site has since taken back."""
        since = latest.trained_since
        folder = self._folder.path / "model"
        is_the_last = latest.number == self._record.number - 1  # a round that failed may have replaced the model
        if since is None or not is_the_last or not (folder / MODEL_FILE).exists():
            return None
        if any(_version_in(reply, CORRECTED_IN) > since for reply in ready.replies.values()):
            return None
        _, arrays, _ = read_model(folder)
        return Trained(arrays, since, latest.holds, are_current=self._changed_in.items() <= latest.trained_on.items())

    def publish(self, coordinator: Coordinator, release: Release, log: RoundLog) -> None:
        assert isinstance(coordinator, LastingCoordinator)
        self._holds = coordinator.names_held(release)
        check_still_members(self._folder, self._record, self._holds)
        if not release.withheld:
            notes = [*self._notes, *coordinator.notes]
            shared = as_detector(release.published, self._category, self._store.spec, self._config, notes)
            with_probes(shared, self._store).save(self._folder.path / "model")

    def delivery(self, site: int, model: RecordDict, release: Release) -> RecordDict:
        return self._about(site, self._holds).beside(model)


def _version_in(reply: RecordDict, name: str) -> int:
    """The version that a site's reply gives under that name, or 0."""
    claimed = reply.metric_records.get(protocol.METRICS, MetricRecord()).get(name)
    return claimed if isinstance(claimed, int) else 0


def _as_failures(answers: Answers) -> dict[int, str]:
    return {site: f"failed: {why}" for site, why in answers.failures.items()}


def _word_on_its_gate(receipt: RecordDict) -> str:
    text = receipt.config_records.get(protocol.CONFIG, ConfigRecord()).get(GATE, "")
    return one_line(str(text), _MOST_RECEIPT)
