"""The coordinator's process: it serves the sites, and runs the rounds that the operator asks for."""

import logging
import socket
import time
from collections.abc import Mapping
from functools import partial

from flwr.app import ConfigRecord, Message, RecordDict

from fedrobust.compat.superlink import SuperLink
from fedrobust.compat.supernode import node_id
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest
from fedrobust.core.progress import log
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.detector.probes import with_probes
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.lasting import LastingCoordinator, check_attendance
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.planning.cautions import majority_notes
from fedrobust.planning.plan import Schedule
from fedrobust.service import keys, message_record
from fedrobust.service.coordinator_folder import RECEIVED_FILE, Connected, CoordinatorFolder, Round, Setup
from fedrobust.service.exchange import GATE, About, job_name
from fedrobust.service.invitation import approved_app, config_of, terms_digest
from fedrobust.strategies.rounds import run_rounds
from fedrobust.transport import protocol
from fedrobust.transport.grid import WatchedGrid
from fedrobust.transport.protocol import FINISH, PREPARE

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_RECONNECT = 15
_OFFLINE = "is offline"


class CoordinatorProcess:
    def __init__(self, folder: CoordinatorFolder, setup: Setup) -> None:
        self._folder, self._setup = folder, setup
        self._config = config = config_of(self._setup.settings, folder.path)
        (self._category,) = config.data.categories or [DEFAULT_CATEGORY]
        self._store = open_store(config, feature_spec(config, self._category, []), ArrayCache(folder.path / "cache"))
        self._terms = terms_digest(self._setup.settings, self._store.spec)
        self._link, self._connected = SuperLink(self._enrol, self._leave), ["unknown"]

    def _enrol(self, token: str, key: bytes) -> None:
        name = self._folder.enrol(token, key)
        fields = [message_record.MessageField.of(*each) for each in (("public-key", key), ("token", token.encode()))]
        message_record.append(self._folder.path / RECEIVED_FILE, name, "joining", fields)
        self._link.admit_only(self._folder.members().values())
        log.info("%s has joined", name)

    def _leave(self, key: bytes) -> None:
        for name in [name for name, known in self._folder.members().items() if known == key]:
            message_record.append(self._folder.path / RECEIVED_FILE, name, "leaving", [])
            self._folder.remove(name, "left")
            log.info("%s has left", name)
        self._link.admit_only(self._folder.members().values())

    def _follow_members(self) -> dict[str, int]:
        """Returns their nodes."""
        members = self._folder.members()
        self._link.admit_only(members.values())
        nodes, online = {name: node_id(key) for name, key in members.items()}, self._link.online()
        if (connected := [name for name, node in nodes.items() if node in online]) != self._connected:
            self._connected = Connected(sites=connected).write(self._folder.path / "connected.json").sites
        return nodes

    def serve(self, listener: socket.socket) -> None:
        pem = (self._folder.path / name for name in (keys.CERTIFICATE_FILE, keys.KEY_FILE))
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        self._folder.forget_former_members()
        self._follow_members()
        with self._link.serving(listener, *pem):
            log.info("the coordinator is listening at %s", self._setup.address)
            patience = time.monotonic() + _SECONDS_TO_RECONNECT
            while True:
                settled = len(self._follow_members()) == len(self._connected) or time.monotonic() > patience
                if settled and (last := self._folder.last_round()) and last.state == "open":
                    self._run_to_its_end(last)
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _run_to_its_end(self, record: Round) -> None:
        log.info("round %d: %s", record.number, "going on" if record.sites else "started")
        try:
            self._run(record)
            log.info("round %d: done", record.number)
        except Exception as error:
            plain = isinstance(error, FedRobustError | OSError)
            log.error("round %d failed: %s", record.number, error if plain else repr(error))
            cause = (str(error) or repr(error)) + ". What sites spent on it stays spent" * bool(self._config.privacy)
            self._folder.save(self._folder.last_round() or record, state="failed", error=cause)
        self._folder.forget_former_members()

    def _with_its_sites(self, record: Round, nodes: Mapping[str, int]) -> Round:
        """They are fixed before any is asked, so that a round that is started again numbers them as before."""
        if record.sites:
            require(record.terms == self._terms, "the terms were changed while it was open; start another round")
            self._link.expect(nodes[name] for name in record.sites if name in nodes and name not in record.offline)
            return record
        require(nodes, "no site has joined yet")
        kept, offline = self._folder.uploads(self._terms), [name for name in nodes if name not in self._connected]
        sites = [name for name in nodes if name not in offline or kept.of(name)]
        check_attendance(self._config, nodes, sites)
        require(len(offline) < len(nodes), "no site is connected")
        held = {name: digest(key) for name, key in self._folder.members().items() if node_id(key) == nodes.get(name)}
        return self._folder.save(record, terms=self._terms, sites=sites, keys=held, offline=offline)

    def _check_still_members(self, record: Round, names: list[str]) -> None:
        gone = record.gone(self._folder.members(), names)
        require(not gone, f"{', '.join(gone)} left while it ran, and no model may hold them; start another round")

    def _run(self, record: Round) -> None:
        nodes, folder = self._follow_members(), self._folder
        record = self._with_its_sites(record, nodes)
        self._check_still_members(record, names := record.sites)
        config, store, by_node = self._config, self._store, {node: name for name, node in nodes.items()}
        schedule = Schedule.of(config, list(range(len(names))))
        coordinator = LastingCoordinator(
            *(config, store.shape, store.search),
            names=names,
            kept=folder.uploads(self._terms),
            journal=folder.path / "journal" / str(record.number),
            absent={site: _OFFLINE for site, name in enumerate(names) if name in record.offline},
        )

        def received(reply: Message) -> None:
            about = reply.metadata
            kind = message_record.kind_of(about.message_type, record.number)
            message_record.append_reply(folder.path / RECEIVED_FILE, by_node[about.src_node_id], kind, reply)

        with self._link.run(approved_app(self._setup.settings, config, store.spec), received) as fleet:
            grid = WatchedGrid(fleet, on_ray=False, between_looks=self._follow_members)  # type: ignore[arg-type]
            grid.label, grid.nodes = f"round {record.number}: ", {site: nodes[n] for site, n in enumerate(names)}
            about = partial(About, version=record.number, enrolled=len(names))
            tell = partial(grid.tell, timeout=config.federated.round_timeout)
            asked = [site for site in grid.nodes if site not in coordinator.absent]
            _, failed = tell(PREPARE, {site: about(number=site).beside(RecordDict()) for site in asked})
            coordinator.absent |= {site: f"failed: {why}" for site, why in failed.items()}
            self._check_ready(coordinator, nodes)
            figures = run_rounds(coordinator, grid, list(grid.nodes), job_name(record.number))
            self._check_still_members(record, coordinator.held)
            notes = [*majority_notes(config, schedule), *coordinator.notes]
            thin, recipients = self._publish(coordinator, notes)
            model, holds = protocol.write_published(coordinator.publish()), coordinator.held
            replies, failed = tell(FINISH, {site: about(number=site, holds=holds).beside(model) for site in recipients})
        failures = coordinator.roster.left_out | coordinator.absent | {s: f"failed: {why}" for s, why in failed.items()}
        folder.save(
            record,
            state="done",
            holds=holds,
            sent={names[site]: _said(reply) for site, reply in replies.items()},
            failures={names[site]: why for site, why in failures.items() if names[site] not in record.offline},
            notes=[*notes, *[thin] * bool(thin)],
            images=coordinator.noisy_images,
            for_all=not thin,
            figures=figures,
        )

    def _publish(self, coordinator: LastingCoordinator, notes: list[str]) -> tuple[str, list[int]]:
        """Returns why not every site is to get the model, if that is so, and those that are."""
        folder, standing = self._folder, self._folder.latest_version()
        coordinator.keep_uploads()
        stands = standing and standing.terms == self._terms and not standing.gone(folder.members(), standing.holds)
        if thin := coordinator.too_thin(standing.images if standing and stands else None):
            served = {name for each in folder.rounds() for name in each.sent if not each.gone(folder.members(), [name])}
            return thin, [site for site in coordinator.present if coordinator.names[site] not in served]
        shared = coordinator.publish().detector(self._category, self._store.spec, self._config, notes)
        with_probes(shared, self._store).save(folder.path / "model")
        return "", coordinator.present

    def _check_ready(self, coordinator: LastingCoordinator, members: Mapping[str, int]) -> None:
        """Before anything is spent."""
        names, absent = coordinator.names, coordinator.absent
        causes = "".join(f". {names[site]} {why}" for site, why in absent.items())
        require(len(absent) < len(names), f"no site is ready{causes}")
        try:
            ready = [name for site, name in enumerate(names) if site not in absent or coordinator.kept.of(name)]
            check_attendance(self._config, members, ready)
        except FedRobustError as error:
            raise FedRobustError(f"{error}{causes}") from None


def _said(reply: RecordDict) -> str:
    return str(reply.config_records.get(protocol.CONFIG, ConfigRecord()).get(GATE, ""))[:300]
