"""Uvicorn, with limits on what a caller can hold before its request has been read."""

import asyncio
import socket
import time
from typing import Any

import h11
import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_HEADER_BYTES = 64 * 1024
SECONDS_FOR_HEADERS = 20
MOST_CONNECTIONS = 512  # half of the files that a process may usually have open
_A_YEAR = 365 * 24 * 3600


class _LimitedProtocol(H11Protocol):
    """A connection may be idle for ever, but not in the middle of its headers. The other parser has no limit."""

    _deadline: asyncio.TimerHandle | None = None
    _last_heard = 0.0  # not by the loop's clock, which under uvloop gives a burst of connections one millisecond

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._last_heard = time.monotonic()
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        others = [each for each in self.connections if isinstance(each, _LimitedProtocol) and each is not self]
        open_ones = [each for each in others if not each.transport.is_closing()]
        if len(open_ones) >= MOST_CONNECTIONS:
            min(open_ones, key=_LimitedProtocol._worth).transport.abort()

    def _worth(self) -> tuple[bool, float]:
        """Connections that have sent a whole request are dropped last, and among equals the longest silent first."""
        has_asked = self.cycle is not None and not self.cycle.more_body
        return has_asked, self._last_heard

    def data_received(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        super().data_received(data)

    def handle_events(self) -> None:
        super().handle_events()
        in_headers = self.conn.their_state is h11.IDLE and bool(self.conn.trailing_data[0])
        if in_headers and not self._deadline:
            self._deadline = self.loop.call_later(SECONDS_FOR_HEADERS, self.transport.abort)
        elif self._deadline and not in_headers:
            self._deadline.cancel()
            self._deadline = None


def limited_server(app: Any, **options: Any) -> uvicorn.Server:
    settings = uvicorn.Config(
        app,
        http=_LimitedProtocol,
        ws="none",
        lifespan="off",
        h11_max_incomplete_event_size=MOST_HEADER_BYTES,
        timeout_keep_alive=_A_YEAR,
        **options,
    )
    return uvicorn.Server(settings)
