"""The coordinator's process: it serves the sites, and runs the rounds that the operator asks for."""

import logging
import socket
import time
from collections.abc import Mapping

from flwr.app import Message

from fedrobust.compat.superlink import SuperLink
from fedrobust.compat.supernode import node_id
from fedrobust.config.files import Settings
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.hashing import digest
from fedrobust.core.progress import log
from fedrobust.data.listing import DEFAULT_CATEGORY
from fedrobust.deployment.full_terms import as_stored
from fedrobust.features.cache import ArrayCache
from fedrobust.federation.lasting import taking_part
from fedrobust.planning.backbone import feature_spec, open_store
from fedrobust.service import keys, message_record
from fedrobust.service.coordinator_folder import RECEIVED_FILE, Connected, CoordinatorFolder, Round, Setup
from fedrobust.service.invitation import approved_app, config_of, shared_settings, terms_digest
from fedrobust.service.message_record import MessageField
from fedrobust.service.version_host import SitesAreAhead, VersionHost, check_still_members
from fedrobust.transport.grid import WatchedGrid

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_RECONNECT = 15


class CoordinatorProcess:
    def __init__(self, folder: CoordinatorFolder, setup: Setup) -> None:
        self._folder = folder
        self._setup = setup
        self._config = config_of(setup.settings, folder.path)
        (self._category,) = self._config.data.categories or [DEFAULT_CATEGORY]
        spec = feature_spec(self._config, self._category, [])
        self._store = open_store(self._config, spec, ArrayCache(folder.path / "cache"))
        self._terms = terms_digest(setup.settings, self._store.spec)
        self._link = SuperLink(self._enrol, self._leave)
        self._connected = ["unknown"]

    def take_over(self, stored: Settings) -> None:
        """Keep the uploads and versions of these stored settings, if they are the same terms with fewer keys given."""
        earlier = terms_digest(stored, self._store.spec)
        if earlier != self._terms and shared_settings(as_stored(stored)) == shared_settings(self._setup.settings):
            self._folder.rename_terms(earlier, self._terms)

    def _enrol(self, token: str, key: bytes) -> None:
        before = self._folder.sites()
        name = self._folder.enrol(token, key)
        self._link.admit_only(self._folder.members().values())
        if self._folder.sites() != before:  # or a member could fill the record by joining again and again
            fields = [MessageField.of("public-key", key), MessageField.of("token", token.encode())]
            message_record.append(self._folder.path / RECEIVED_FILE, name, "joining", fields)
            log.info("%s has joined", name)

    def _leave(self, key: bytes) -> None:
        for name in [name for name, known in self._folder.members().items() if known == key]:
            message_record.append(self._folder.path / RECEIVED_FILE, name, "leaving", [])
            self._folder.remove(name, "left")
            log.info("%s has left", name)
        self._link.admit_only(self._folder.members().values())

    def _follow_members(self) -> dict[str, int]:
        """Admit the folder's members and no others, and note who is connected. Returns their nodes."""
        members = self._folder.members()
        self._link.admit_only(members.values())
        nodes = {name: node_id(key) for name, key in members.items()}
        online = self._link.online()
        connected = [name for name, node in nodes.items() if node in online]
        if connected != self._connected:
            Connected(sites=connected).write(self._folder.path / "connected.json")
            self._connected = connected
        return nodes

    def serve(self, listener: socket.socket) -> None:
        logging.getLogger("flwr").setLevel(logging.CRITICAL)
        self._folder.forget_former_members()
        self._follow_members()
        with self._link.serving(listener, self._folder.path / keys.CERTIFICATE_FILE, self._folder.path / keys.KEY_FILE):
            log.info("the coordinator is listening at %s", self._setup.address)
            patience = time.monotonic() + _SECONDS_TO_RECONNECT
            while True:
                all_are_back = len(self._follow_members()) == len(self._connected)
                last = self._folder.last_round()
                if last and last.state == "open" and (all_are_back or time.monotonic() > patience):
                    self._run_to_its_end(last)
                time.sleep(_SECONDS_BETWEEN_LOOKS)

    def _run_to_its_end(self, record: Round) -> None:
        log.info("round %d: %s", record.number, "going on" if record.sites else "started")
        try:
            self._run(record)
            log.info("round %d: done", record.number)
        except SitesAreAhead as ahead:
            log.warning("round %d: %s, so it goes on as round %d", record.number, ahead, ahead.latest + 1)
            self._folder.renumber(self._as_saved(record), ahead.latest + 1, str(ahead))
        except Exception as error:
            is_explained = isinstance(error, FedRobustError | OSError)
            log.error("round %d failed: %s", record.number, error if is_explained else repr(error))
            cause = str(error) or repr(error)
            if self._config.privacy:
                cause += ". What sites spent on it stays spent"
            self._folder.save(self._as_saved(record), state="failed", error=cause)
        self._folder.forget_former_members()

    def _as_saved(self, record: Round) -> Round:
        return Round.read(self._folder.round_file(record.number))

    def _with_its_sites(self, record: Round, nodes: Mapping[str, int]) -> Round:
        """The round with its sites. They are fixed before any is asked, so that a restart numbers them as before."""
        if record.sites:
            require(record.terms == self._terms, "the terms were changed while it was open; start another round")
            self._link.expect(nodes[name] for name in record.sites if name in nodes and name not in record.offline)
            return record
        require(nodes, "no site has joined yet")
        offline = [name for name in nodes if name not in self._connected]
        sites = taking_part(nodes, offline, self._folder.uploads(self._terms), self._config.federated.min_clients)
        require(len(offline) < len(nodes), "no site is connected")
        members = self._folder.members()
        key_digests = {name: digest(key) for name, key in members.items() if node_id(key) == nodes.get(name)}
        return self._folder.save(record, terms=self._terms, sites=sites, keys=key_digests, offline=offline)

    def _run(self, record: Round) -> None:
        nodes = self._follow_members()
        record = self._with_its_sites(record, nodes)
        check_still_members(self._folder, record, record.sites)
        name_of = {node: name for name, node in nodes.items()}

        def note_down(reply: Message) -> None:
            kind = message_record.kind_of(reply.metadata.message_type, record.number)
            sender = name_of[reply.metadata.src_node_id]
            message_record.append_reply(self._folder.path / RECEIVED_FILE, sender, kind, reply)

        app = approved_app(self._setup.settings, self._config, self._store.spec)
        with self._link.run(app, note_down) as fleet:
            grid = WatchedGrid(fleet, on_ray=False, between_looks=self._follow_members)  # type: ignore[arg-type]
            grid.label = f"round {record.number}: "
            grid.nodes = {site: nodes[name] for site, name in enumerate(record.sites)}
            VersionHost(self._folder, record, self._config, self._category, self._store, grid).run()
