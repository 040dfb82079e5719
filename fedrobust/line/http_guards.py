"""What a request must pass before it is handled."""

import asyncio
import hmac
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fedrobust.core.sockets import is_loopback

_SECONDS_FOR_A_BODY = 60
_UPLOAD_BYTES = 2**29
STATION = "/station"  # where all that the screen asks for lies, but for its page at /
_STATION_BYTES = 16 * 1024
_CLOSE = {"Connection": "close"}


@dataclass(frozen=True)
class Limits:
    token: str | None
    most_bytes: int
    most_waiting: int


@dataclass(eq=False)
class _Upload:
    deadline: asyncio.Timeout
    size: int = 0


def _check_size(size: int, most_bytes: int, headers: dict[str, str] | None = None) -> None:
    if size > most_bytes:
        too_large = f"the request is over the limit of {most_bytes:,} bytes"
        raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, too_large, headers)


class Guards:
    """ASGI middleware that checks the caller, and limits the size and the time of each body.

    An upload takes no place in the queue of frames. If the unfinished ones fill their memory, the oldest is dropped.
    """

    def __init__(self, app: ASGIApp, limits: Limits, refusal: Callable[[Request, HTTPException], Response]) -> None:
        self._app = app
        self._limits = limits
        self._refusal = refusal
        self._uploads = list[_Upload]()

    def _check_browser(self, request: Request) -> None:
        """The station's own page may call it, and no other. The station itself checks who has signed in."""
        if not self._limits.token and not is_loopback(request.url.hostname or ""):
            raise HTTPException(HTTPStatus.FORBIDDEN, "under another host name, the station needs --token_file")
        origin = request.headers.get("origin")
        is_own_origin = origin is None or origin.partition("://")[2] == request.headers.get("host")
        is_a_link = request.method == "GET" and request.scope["path"] == "/"
        is_own_site = is_a_link or request.headers.get("sec-fetch-site", "none") in ("none", "same-origin")
        if not (is_own_origin and is_own_site):
            raise HTTPException(HTTPStatus.FORBIDDEN, "only the station's own page may ask for this")

    def _check_program(self, request: Request) -> None:
        token = self._limits.token
        (scheme, _, given) = request.headers.get("authorization", "").partition(" ")
        if token and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())):
            needed = "this needs the header 'Authorization: Bearer TOKEN'"
            raise HTTPException(HTTPStatus.UNAUTHORIZED, needed, {"WWW-Authenticate": "Bearer"})
        # Any web page can make the browser on this machine call loopback.
        if not token and ("origin" in request.headers or not is_loopback(request.url.hostname or "")):
            raise HTTPException(HTTPStatus.FORBIDDEN, "a web page, or a caller under another host name, needs a token")

    def _make_room(self) -> None:
        room = max(_UPLOAD_BYTES, 2 * self._limits.most_bytes)
        while sum(upload.size for upload in self._uploads) > room:
            oldest = self._uploads.pop(0)
            if not oldest.deadline.expired():
                oldest.deadline.reschedule(0)

    async def _whole_body(self, receive: Receive, most_bytes: int) -> Message:
        """The body as one message, or the message that says that the caller has gone."""
        upload = _Upload(asyncio.timeout(_SECONDS_FOR_A_BODY))
        pieces = []
        try:
            async with upload.deadline:
                self._uploads.append(upload)
                while (message := await receive())["type"] == "http.request":
                    pieces.append(message.get("body", b""))
                    upload.size += len(pieces[-1])
                    _check_size(upload.size, most_bytes, _CLOSE)
                    if not message.get("more_body"):
                        return {"type": "http.request", "body": b"".join(pieces)}
                    self._make_room()
                return message
        except TimeoutError:
            raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, "the request did not arrive in time", _CLOSE) from None
        finally:
            if upload in self._uploads:
                self._uploads.remove(upload)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        is_of_the_station = scope["path"] == "/" or scope["path"].startswith(f"{STATION}/")
        check = self._check_browser if is_of_the_station else self._check_program
        most_bytes = _STATION_BYTES if is_of_the_station else self._limits.most_bytes
        try:
            check(request)
            _check_size(int(request.headers.get("content-length", 0)), most_bytes)
            unread = [await self._whole_body(receive, most_bytes)]
        except HTTPException as error:
            return await self._refusal(request, error)(scope, receive, send)

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        await self._app(scope, replay, send)
