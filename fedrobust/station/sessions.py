"""Who is at a screen. A session is a signed cookie, so it outlasts a restart of the line."""

import base64
import hmac
import secrets
import time
from pathlib import Path
from typing import NamedTuple

from fedrobust.core.files import atomic

_SECRET_FILE = "station.key"
LIFETIME_SECONDS = 7 * 24 * 3600


class Session(NamedTuple):
    """`csrf` is what the page sends with each change. Another page could make the browser send the cookie, not this."""

    name: str
    csrf: str


def are_equal(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Sessions:
    """A new token, or a new secret in the record's folder, signs everybody out."""

    def __init__(self, folder: Path, token: str | None) -> None:
        path = folder / _SECRET_FILE
        if not path.exists():
            with atomic(path) as file:
                file.write(secrets.token_bytes(32))
            path.chmod(0o600)
        self._key = path.read_bytes() + (token or "").encode()

    def _signature(self, purpose: str, text: str) -> str:
        return hmac.new(self._key, f"{purpose} {text}".encode(errors="replace"), "sha256").hexdigest()

    def cookie_for(self, name: str) -> str:
        ends = int(time.time()) + LIFETIME_SECONDS
        content = f"{base64.b16encode(name.encode()).decode()}.{ends}.{secrets.token_hex(8)}"
        return f"{content}.{self._signature('cookie', content)}"

    def read(self, cookie: str) -> Session | None:
        """None for a cookie that is missing, forged or too old."""
        content, _, signature = cookie.rpartition(".")
        if not are_equal(signature, self._signature("cookie", content)):
            return None
        name, ends, _ = content.split(".")
        if int(ends) < time.time():
            return None
        return Session(base64.b16decode(name).decode(), self._signature("csrf", content))
