"""A SuperNode on Flower's Fleet client. It never fetches an app: messages go to the one that it was started with."""

import hashlib
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from email.utils import parsedate_to_datetime
from types import SimpleNamespace
from typing import Any

import httpx
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_private_key
from flwr.app import Message
from flwr.app.message import remove_content_from_message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.inflatable import inflatable_protobuf_utils as calls
from flwr.supercore.inflatable import inflatable_utils as transfer
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, iterate_object_tree
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fedrobust.compat.proxies import clients_for
from fedrobust.core.errors import FedRobustError
from fedrobust.core.progress import log
from fedrobust.core.text import one_line

INVITATION_HEADER = "x-invitation"
HEARTBEAT_SECONDS = 30  # a node is offline after twice as long without one
_SECONDS_BETWEEN_BEATS = 5
_SECONDS_BETWEEN_PULLS = 0.5
_SECONDS_BETWEEN_TRIES = 1
_SIGNED_AT_HEADER = "flwr-timestamp"
# How far a signature's time may lie from the SuperLink's. Its Date header can be two seconds old.
_MOST_SECONDS_AHEAD = 5
_MOST_SECONDS_BEHIND = 300

# Takes a message with no content yet, the hash of its run's app, and a function that fetches the whole message.
Handler = Callable[[Message, str, Callable[[], Message]], Message]


class Refused(FedRobustError):
    """Trying again would not help."""


def _clock_fault(refusal: httpx.Response) -> str:
    """How this machine's clock is off, if that is why the SuperLink has refused a signature."""
    try:
        signed_at = datetime.fromisoformat(refusal.request.headers[_SIGNED_AT_HEADER])
        seconds_ahead = (signed_at - parsedate_to_datetime(refusal.headers["date"])).total_seconds()
    except (KeyError, TypeError, ValueError):
        return ""
    if seconds_ahead >= _MOST_SECONDS_AHEAD:
        return f"over {_MOST_SECONDS_AHEAD} seconds ahead of"
    return f"over {_MOST_SECONDS_BEHIND} seconds behind" if seconds_ahead <= -_MOST_SECONDS_BEHIND else ""


def node_id(public_key: bytes) -> int:
    """The same after a restart of either side."""
    return 2 + int.from_bytes(hashlib.sha256(public_key).digest()[:7])


class SuperNode:
    def __init__(self, address: str, certificate: str, private_key: bytes) -> None:
        key: Any = load_pem_private_key(private_key, None)
        self.public_key: bytes = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
        self._address = address
        self._token = ""
        signing: Any = [NodeAuthHttpInterceptor(key, key.public_key()), SimpleNamespace(intercept=self._with_token)]
        with clients_for(address):
            self._client = FleetHttpClient.from_server_address(address, False, certificate.encode(), signing)
        self._client._client.follow_redirects = False  # or the SuperLink could aim it at any host
        self._node: Node | None = None

    def _with_token(self, context: Any, call_next: Any) -> Any:
        context.request.headers.update({INVITATION_HEADER: self._token} if self._token else {})
        return call_next(context)

    @contextmanager
    def _explained(self, unknown_key: str) -> Iterator[None]:
        about = f"the coordinator at {self._address}"
        try:
            yield
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            if not error.response.is_client_error:
                raise FedRobustError(f"{about} answers with the status {status}") from None
            clock_fault = _clock_fault(error.response) if status == httpx.codes.UNAUTHORIZED else ""
            if clock_fault:
                raise FedRobustError(f"this machine's clock is {clock_fault} that of {about}; set it right") from None
            cause = unknown_key
            with suppress(ValueError, LookupError, TypeError):
                cause = error.response.json()["detail"] if status == httpx.codes.FORBIDDEN else cause
            raise Refused(f"{about} refuses: {one_line(str(cause), 300)}") from None
        except httpx.TransportError as error:
            if "CERTIFICATE_VERIFY_FAILED" in str(error) or isinstance(error.__cause__, ssl.SSLCertVerificationError):
                raise Refused(f"{about} does not have the certificate of the invitation") from None
            raise FedRobustError(f"{about} cannot be reached: {error}") from None

    def register(self, token: str) -> None:
        self._token = token
        with self._explained("it takes no invitation"):
            self._client.RegisterNode(fleet.RegisterNodeFleetRequest(public_key=self.public_key))
        self._token = ""

    def unregister(self) -> None:
        with self._explained("this site is not a member"):
            self._client.UnregisterNode(fleet.UnregisterNodeFleetRequest(node_id=node_id(self.public_key)))

    def _activate(self) -> Node:
        request = fleet.ActivateNodeRequest(public_key=self.public_key, heartbeat_interval=HEARTBEAT_SECONDS)
        with self._explained("this site's key is not a member's; it has left, or was removed"):
            return Node(node_id=self._client.ActivateNode(request).node_id)

    def _beat(self, stop: threading.Event) -> None:
        while not stop.wait(_SECONDS_BETWEEN_BEATS):
            node = self._node
            if node:
                with suppress(httpx.HTTPError, ValueError):
                    beat = SendNodeHeartbeatRequest(node=node, heartbeat_interval=HEARTBEAT_SECONDS)
                    self._client.SendNodeHeartbeat(beat)

    def _answer_next(self, node: Node, handle: Handler) -> None:
        client = self._client
        pulled = client.PullMessages(fleet.PullMessagesRequest(node=node))
        if not pulled.messages_list:
            time.sleep(_SECONDS_BETWEEN_PULLS)
            return
        header = message_from_proto(pulled.messages_list[0])
        name = header.metadata.message_id
        run_id = header.metadata.run_id

        def fetch() -> Message:
            names = [tree.object_id for tree in iterate_object_tree(pulled.message_object_trees[0])]
            pull = calls.make_pull_object_fn_protobuf(client.PullObject, node, run_id)
            whole: Any = transfer.inflate_object_from_contents(name, transfer.pull_objects(names, pull, max_time=300))
            return Message(content=whole.content, metadata=header.metadata)  # type: ignore[call-overload]

        reply = handle(header, client.GetRun(GetRunRequest(node=node, run_id=run_id)).run.fab_hash, fetch)
        vars(reply.metadata)["_message_id"] = reply.object_id
        pushed = client.PushMessages(
            fleet.PushMessagesRequest(
                node=node,
                messages_list=[message_to_proto(remove_content_from_message(reply))],
                message_object_trees=[get_object_tree(reply)],
            )
        )
        push = calls.make_push_object_fn_protobuf(client.PushObject, node, run_id, pushed.session_id)
        transfer.push_objects(get_all_nested_objects(reply), push, object_ids_to_push=set(pushed.objects_to_push))

    def serve(self, handle: Handler, between_messages: Callable[[], None] = lambda: None) -> None:
        """Answer messages until it is interrupted or refused. After any other failure it connects anew."""
        stop = threading.Event()
        failure = ""
        threading.Thread(target=self._beat, args=(stop,), name="heartbeat", daemon=True).start()
        try:
            while True:
                try:
                    between_messages()
                    if not self._node:
                        self._node = self._activate()
                        failure = ""
                        log.info("connected to the coordinator at %s", self._address)
                    self._answer_next(self._node, handle)
                except Refused:
                    raise
                except Exception as error:  # of the network, or of bytes that are a stranger's
                    cause = str(error).partition("\n")[0] or type(error).__name__
                    if cause != failure:
                        log.warning("trying again: %s", cause)
                    self._node = None
                    failure = cause
                    time.sleep(_SECONDS_BETWEEN_TRIES)
        finally:
            stop.set()
            if self._node:
                with suppress(httpx.HTTPError, ValueError):
                    self._client.DeactivateNode(fleet.DeactivateNodeRequest(node_id=self._node.node_id))
