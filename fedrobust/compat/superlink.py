"""A SuperLink with Flower's Fleet API alone. It has no Control or Runtime API, so no request can start a run."""

import socket
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from fastapi import APIRouter, FastAPI, Header, HTTPException, Request
from flwr.app import Error, Message
from flwr.app.message import remove_content_from_message
from flwr.common.constant import NOOP_FLWR_AID, SUPERLINK_NODE_ID, ErrorCode, Status
from flwr.proto.fleet_pb2 import PushMessagesResponse, RegisterNodeFleetResponse, UnregisterNodeFleetResponse
from flwr.proto.node_pb2 import NodeInfo
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import NOOP_FEDERATION_ID, NodeStatus, TaskType
from flwr.supercore.error import http_error_translator
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.protobuf.routing import ProtobufRoute
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_DEPENDENCY, ProtobufTranslationMiddleware
from flwr.supercore.task_identity import TaskIdentity
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import router as fleet_router
from flwr.superlink.servicer.fleet import fleet_handlers
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware

from fedrobust.compat.http_server import limited_server
from fedrobust.compat.supernode import HEARTBEAT_SECONDS, INVITATION_HEADER, node_id
from fedrobust.core.errors import FedRobustError

_MOST_BYTES = 64 * 2**20  # of one request; Flower sends arrays in pieces
_Asked = Annotated[Any, PROTOBUF_REQUEST_DEPENDENCY]  # its signature has been checked


class _State(InMemoryLinkState):
    def __init__(self) -> None:
        super().__init__(NoOpFederationManager(), ObjectStoreFactory().store())
        self.activations = Counter[int]()

    def activate_node(self, node_id: int, heartbeat_interval: float) -> bool:
        """Flower would refuse a node that was killed, until its heartbeat has run out."""
        self.deactivate_node(node_id)
        self.activations[node_id] += 1
        return super().activate_node(node_id, heartbeat_interval)


async def _bounded(request: Request, call_next: Any) -> Any:
    if "transfer-encoding" in request.headers or int(request.headers.get("content-length", 0)) > _MOST_BYTES:
        raise HTTPException(413, f"a request must state its length, of at most {_MOST_BYTES} bytes")
    return await call_next(request)


class SuperLink:
    """`enrol` takes an invitation's token and a public key that the caller has proved to hold. `leave` takes a key."""

    def __init__(self, enrol: Callable[[str, bytes], None], leave: Callable[[bytes], None]) -> None:
        self._state = state = _State()
        ours = APIRouter(prefix="/v1/fleet", route_class=ProtobufRoute)

        @ours.post("/register-node")
        def register(
            asked: _Asked, token: Annotated[str, Header(alias=INVITATION_HEADER)]
        ) -> RegisterNodeFleetResponse:
            try:
                enrol(token, asked.public_key)
            except FedRobustError as error:
                raise HTTPException(403, str(error)) from None
            return RegisterNodeFleetResponse(node_id=node_id(asked.public_key))

        @ours.post("/unregister-node")
        def unregister(asked: _Asked) -> UnregisterNodeFleetResponse:
            leave(state.nodes[asked.node_id].public_key)
            return UnregisterNodeFleetResponse()

        @ours.post("/push-messages")
        def push(pushed: _Asked) -> PushMessagesResponse:
            """Flower would pass on what one node addresses to another in the SuperLink's name."""
            for about in (message.metadata for message in pushed.messages_list):
                if not about.reply_to_message_id or about.src_node_id != pushed.node.node_id:
                    raise HTTPException(403, "a node may only reply, and in its own name")
            return fleet_handlers.push_messages(pushed, state)

        outer = [Middleware(BaseHTTPMiddleware, dispatch=each) for each in (http_error_translator, _bounded)]
        inner = [Middleware(ProtobufTranslationMiddleware), Middleware(NodeAuthMiddleware)]
        self._app = FastAPI(openapi_url=None, middleware=[*outer, *inner])
        self._app.state.linkstate_factory = SimpleNamespace(state=lambda: state)
        self._app.include_router(ours)
        self._app.include_router(fleet_router)

    @contextmanager
    def serving(self, listener: socket.socket, certificate: Path, key: Path) -> Iterator[None]:
        server = limited_server(
            self._app, ssl_certfile=certificate, ssl_keyfile=key, log_level="error", timeout_graceful_shutdown=1
        )
        server.config.load()
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],), name="superlink", daemon=True)
        thread.start()
        try:
            yield
        finally:
            server.should_exit = True
            thread.join(5)

    def admit_only(self, keys: Collection[bytes]) -> None:
        state = self._state
        ids = {key: node_id(key) for key in keys}
        with state.lock:
            state.node_public_key_to_node_id = ids
            state.nodes = {
                node: state.nodes.get(node) or NodeInfo(node_id=node, status=NodeStatus.REGISTERED, public_key=key)
                for key, node in ids.items()
            }

    def online(self) -> set[int]:
        return {node.node_id for node in self._state.get_node_info(statuses=[NodeStatus.ONLINE])}

    def expect(self, nodes: Iterable[int]) -> None:
        """Counts them as online for as long as a heartbeat would."""
        for node in nodes:
            self._state.acknowledge_node_heartbeat(node, HEARTBEAT_SECONDS)

    @contextmanager
    def run(self, app: str, received: Callable[[Message], None]) -> Iterator["FleetGrid"]:
        """A run names its `app` by a hash, and holds no code. `received` sees every reply."""
        state = self._state
        run_id = state.create_run(
            "fedrobust", "", app, {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, TaskType.SERVER_APP
        )
        task = state.task_store[state.run_ids[run_id].run.primary_task_id or 0]
        task.status.status = Status.RUNNING
        TaskIdentity.task_id = task.task_id
        TaskIdentity.run_id = run_id
        TaskIdentity.node_id = SUPERLINK_NODE_ID
        try:
            yield FleetGrid(state, run_id, received)
        finally:
            task.status.status = Status.FINISHED
            state.delete_messages(set(state.message_ins_store))
            state.object_store.delete_objects_in_run(run_id)


class FleetGrid:
    """Hands messages to the nodes. One that connects anew is given again the message that it had not answered."""

    def __init__(self, state: _State, run_id: int, received: Callable[[Message], None]) -> None:
        self._state = state
        self._received = received
        self.run = SimpleNamespace(run_id=run_id)
        self._waiting = dict[str, tuple[Message, int]]()

    def get_node_ids(self) -> set[int]:
        return self._state.get_nodes(self.run.run_id)

    def push_messages(self, messages: list[Message]) -> list[str]:
        for message in messages:
            about = message.metadata
            vars(about)["_message_id"] = message.object_id
            self._waiting[about.message_id] = message, self._state.activations[about.dst_node_id]
            self._state._store_generated_message(message)
            self._state.store_message_ins(remove_content_from_message(message))
        return [message.metadata.message_id for message in messages]

    def _reply(self, asked: Message) -> Message | None:
        """None until all of it has arrived. Of what the node wrote, only the content is believed."""
        store = self._state.object_store
        name = self._state.message_ins_id_to_message_res_id.get(asked.metadata.message_id)
        if not name:
            return None
        try:
            pieces: Any = {
                t.object_id: store.get(t.object_id) for t in iterate_object_tree(store.get_object_tree(name))
            }
            if not all(pieces.values()):
                return None
            sent: Any = inflate_object_from_contents(name, pieces)
            reply = Message(sent.error if sent.has_error() else sent.content, reply_to=asked)
        except Exception:  # the bytes are a stranger's
            reply = Message(Error(ErrorCode.MESSAGE_UNAVAILABLE, "its reply cannot be decoded"), reply_to=asked)
        self._received(reply)
        return reply

    def _forget(self, name: str) -> None:
        state = self._state
        for each in filter(None, (name, state.message_ins_id_to_message_res_id.get(name))):
            state.object_store.delete(each)
        state.delete_messages({name})
        del self._waiting[name]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        online = self.get_node_ids()
        replies = []
        for name in message_ids:
            asked, activation = self._waiting[name]
            node = asked.metadata.dst_node_id
            reply = self._reply(asked)
            if reply or node not in online:
                replies.append(reply or Message(Error(ErrorCode.NODE_UNAVAILABLE, "it is offline"), reply_to=asked))
                self._forget(name)
            elif activation != self._state.activations[node]:
                self._forget(name)
                self.push_messages([asked])
        return replies
