"""What a request must pass before any of its body is read."""

import asyncio
import hmac
import ipaddress
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_SECONDS_FOR_A_BODY = 60


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Limits:
    token: str | None
    most_bytes: int
    most_waiting: int


class Guards:
    """ASGI middleware. Only a POST takes a place in the queue, so that health and metrics answer when it is full."""

    def __init__(self, app: ASGIApp, limits: Limits, refusal: Callable[[Request, HTTPException], Response]) -> None:
        self._app, self._limits, self._refusal, self._waiting = app, limits, refusal, 0
        self._too_large = f"the request is over the limit of {limits.most_bytes:,} bytes"

    def _check(self, request: Request) -> None:
        token, (scheme, _, given) = self._limits.token, request.headers.get("authorization", "").partition(" ")
        if token and not (scheme.lower() == "bearer" and hmac.compare_digest(given.encode(), token.encode())):
            needed = "this needs the header 'Authorization: Bearer TOKEN'"
            raise HTTPException(HTTPStatus.UNAUTHORIZED, needed, {"WWW-Authenticate": "Bearer"})
        # Any web page can make the browser on this machine call loopback.
        if not token and ("origin" in request.headers or not is_loopback(request.url.hostname or "")):
            raise HTTPException(HTTPStatus.FORBIDDEN, "a web page, or a caller under another host name, needs a token")
        if int(request.headers.get("content-length", 0)) > self._limits.most_bytes:
            raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, self._too_large)
        if request.method == "POST" and self._waiting >= self._limits.most_waiting:
            full = f"{self._waiting} requests are waiting, which is the limit"
            raise HTTPException(HTTPStatus.SERVICE_UNAVAILABLE, full, {"Retry-After": "1"})

    def _limited(self, receive: Receive) -> Receive:
        left, deadline = self._limits.most_bytes, asyncio.get_running_loop().time() + _SECONDS_FOR_A_BODY

        async def limited() -> Message:
            nonlocal left
            try:
                async with asyncio.timeout_at(deadline):
                    message = await receive()
            except TimeoutError:
                slow = f"the request did not arrive within {_SECONDS_FOR_A_BODY} seconds"
                raise HTTPException(HTTPStatus.REQUEST_TIMEOUT, slow) from None
            if (left := left - len(message.get("body", b""))) < 0:
                raise HTTPException(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, self._too_large)
            return message

        return limited

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        try:
            self._check(request)
        except HTTPException as error:
            return await self._refusal(request, error)(scope, receive, send)
        self._waiting += request.method == "POST"
        try:
            await self._app(scope, self._limited(receive), send)
        finally:
            self._waiting -= request.method == "POST"
