"""A site's process. It answers with the fedrobust that is installed here, under the terms that were accepted here."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict

from fedrobust.clients.app import client_app
from fedrobust.compat.flower import app_refused, failure
from fedrobust.compat.supernode import SuperNode
from fedrobust.core.errors import FedRobustError
from fedrobust.core.hashing import digest
from fedrobust.core.progress import log
from fedrobust.deployment.discretion import answer_on_the_record, at_a_fixed_time
from fedrobust.privacy.ledger import Refusal
from fedrobust.service import keys, message_record
from fedrobust.service.exchange import CHANGED_IN, CORRECTED_IN, GATE, LATEST_VERSION, About
from fedrobust.service.invitation import approved_app
from fedrobust.service.site_folder import SENT_FILE, Membership, SiteFolder
from fedrobust.service.site_rounds import RoundIsPast, SiteRounds
from fedrobust.transport import protocol
from fedrobust.transport.protocol import FINISH, PREPARE

_NOT_APPROVED = (
    "refuses this run: its app, its terms, its backbone's weights or its version of fedrobust are not those that "
    "the site accepted"
)
_FAILED = "the cause is in that site's own log"


class SiteProcess:
    def __init__(self, folder: SiteFolder, membership: Membership) -> None:
        self._folder = folder
        self._invitation = membership.invitation
        self._node = SuperNode(self._invitation.address, self._invitation.certificate, keys.own_key(folder.path))
        self.rounds = SiteRounds(folder, membership, digest(self._node.public_key)[:16])
        self._app = client_app(
            lambda _, job: self.rounds.site(job),
            answer_on_the_record,
            lambda _: at_a_fixed_time(self.rounds.config, is_release=True),
        )
        self._app.query(PREPARE)(self._prepare)
        self._app.query(FINISH)(self._finish)
        self._context = Context(0, 0, {protocol.SITE: 0}, RecordDict(), {})
        self._last_reply: Message | None = None
        self._is_waiting = False  # a version is, for the folder of the line's model
        self._open_version: int | None = None  # kept here, as reading it takes longer the more defects a site has

    def _record(self, kind: str, fields: dict[str, bytes]) -> None:
        described = [message_record.MessageField.of(*field) for field in fields.items()]
        message_record.append(self._folder.path / SENT_FILE, self._invitation.address, kind, described)

    def join(self) -> None:
        self._record("joining", {"public-key": self._node.public_key, "token": self._invitation.token.encode()})
        self._node.register(self._invitation.token)
        self._folder.save(self.rounds.membership, joined=True)

    def leave(self) -> None:
        self._record("leaving", {})
        self._node.unregister()
        self._folder.save(self.rounds.membership, left=True)

    def serve(self) -> None:
        self._approved = approved_app(self._invitation.settings, self.rounds.config, self.rounds.store.spec)
        self._open_version = self.rounds.open_version()
        self._is_waiting = bool(self.rounds.waiting_version())
        self._node.serve(self._handle, self._install_what_waits)

    def _install_what_waits(self) -> None:
        version = self.rounds.waiting_version() if self._is_waiting else None
        self._is_waiting = bool(version and self.rounds.install(version).is_waiting)

    @contextmanager
    def _changing_the_round(self) -> Iterator[None]:
        with at_a_fixed_time(self.rounds.config):
            try:
                yield
            finally:
                self._open_version = self.rounds.open_version()

    def _prepare(self, message: Message, _: Context) -> Message:
        """A site that is past the round says how far it is, so that the coordinator can go on from there."""
        content = RecordDict()
        try:
            with self._changing_the_round():
                self.rounds.prepare(About.within(message.content))
        except RoundIsPast as past:
            log.warning("the site %s", past)
            content[protocol.METRICS] = MetricRecord({LATEST_VERSION: past.latest})
            return Message(content, reply_to=message)
        if self.rounds.config.method.reports_changes:
            taught = self._folder.taught()
            content[protocol.METRICS] = MetricRecord({CHANGED_IN: taught.changed_in, CORRECTED_IN: taught.corrected_in})
        return Message(content, reply_to=message)

    def _finish(self, message: Message, _: Context) -> Message:
        """Under privacy the reply is the same whatever happened."""
        with self._changing_the_round():
            version = self.rounds.finish(message.content)
        self._is_waiting = version.is_waiting
        content = RecordDict()
        if not self.rounds.config.privacy:
            if version.error:
                raise Refusal(_FAILED)
            content[protocol.CONFIG] = ConfigRecord({GATE: version.outcome})
        return Message(content, reply_to=message)

    def _answer(self, header: Message, app: str, fetch: Callable[[], Message]) -> Message:
        about = header.metadata
        if app != self._approved:
            log.warning("the site %s", _NOT_APPROVED)
            return app_refused(header, _NOT_APPROVED)
        if self._context.run_id != about.run_id:
            self._context = Context(about.run_id, about.dst_node_id, self._context.node_config, RecordDict(), {})
        message = fetch()
        try:
            return self._app(message, self._context)
        except Exception as error:  # any text but a refusal's could name an image
            log.error("%s", error if isinstance(error, FedRobustError | OSError) else repr(error))
            reason = str(error) if isinstance(error, Refusal) else _FAILED
            privacy = self.rounds.config.privacy
            if privacy:
                reason = reason.replace(str(privacy.ledger_dir), "its folder")
            return failure(header, reason)

    def _handle(self, header: Message, app: str, fetch: Callable[[], Message]) -> Message:
        """Every reply passes here, and is in the record before it leaves. A message that comes again gets the same."""
        reply = self._last_reply
        before = self._open_version
        if not reply or reply.metadata.reply_to_message_id != header.metadata.message_id:
            reply = self._answer(header, app, fetch)
            self._last_reply = reply
        kind = message_record.kind_of(header.metadata.message_type, self._open_version or before)
        message_record.append_reply(self._folder.path / SENT_FILE, self._invitation.address, kind, reply)
        return reply
