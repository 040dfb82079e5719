"""Publishes a line's decisions and alarms by MQTT. A broker that is away never delays or changes a decision."""

import json
import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote, urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.progress import log
from fedrobust.core.sockets import is_loopback
from fedrobust.line.inspector import Frame, Inspection
from fedrobust.line.line import Alarm

_PORTS = {"mqtt": 1883, "mqtts": 8883}
_AT_LEAST_ONCE = 1
_MOST_QUEUED = 10_000  # messages, while the broker is away
_KEEPALIVE_SECONDS = 10
_SECONDS_TO_SAY_GOODBYE = 2


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    prefix: str
    user: str | None
    password: str | None
    tls: ssl.SSLContext | None

    @classmethod
    def of(cls, address: str, password: str | None, authority: Path | None) -> Self:
        """From `mqtts://user@host:port/prefix`. `authority` is a PEM file to trust in place of the system's."""
        try:
            parts = urlsplit(address)
            port = parts.port
        except ValueError as error:
            raise FedRobustError(f"--mqtt: is no address: {error}") from error
        require(parts.scheme in _PORTS and parts.hostname, "--mqtt: must look like mqtts://user@host:8883/plant/line1")
        assert parts.hostname
        prefix = unquote(parts.path).strip("/") or "fedrobust"
        is_secure = parts.scheme == "mqtts"
        require(not parts.password, "--mqtt: other users could read a password there; give --mqtt_password_file")
        require(not {"+", "#", "\0"} & set(prefix) and not parts.fragment, "--mqtt: a topic cannot hold + or #")
        require(parts.username or not password, "--mqtt: a password needs a user, as in mqtts://user@host")
        require(is_secure or not authority, "--mqtt_ca: needs an address that starts with mqtts://")
        require(
            is_secure or not password or is_loopback(parts.hostname),
            "--mqtt: the password would cross the network unencrypted; use mqtts://",
        )
        try:
            tls = ssl.create_default_context(cafile=authority) if is_secure else None
        except OSError as error:
            raise FedRobustError(f"--mqtt_ca: {authority} is no PEM certificate: {error}") from error
        user = unquote(parts.username) if parts.username else None
        return cls(parts.hostname, port or _PORTS[parts.scheme], prefix, user, password, tls)


class Publisher:
    """A line's listener. Another thread connects and sends, so a message is only put into a queue."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._standing = list[Alarm]()
        self._is_away = False
        self._client = Client(CallbackAPIVersion.VERSION2)
        self._client.max_queued_messages_set(_MOST_QUEUED)
        self._client.reconnect_delay_set(1, 10)
        self._client.will_set(self._topic("status"), self._status(is_online=False), _AT_LEAST_ONCE, retain=True)
        self._client.on_connect = self._connected
        self._client.on_connect_fail = lambda *_: self._note_absence(
            "cannot be reached, or its certificate is not trusted"
        )
        if broker.user:
            self._client.username_pw_set(broker.user, broker.password)
        if broker.tls:
            self._client.tls_set_context(broker.tls)

    def _topic(self, subject: str, product: str = "") -> str:
        """A product's name is one level, whatever it holds."""
        return "/".join(filter(None, [self._broker.prefix, subject, quote(product, safe="")]))

    def _status(self, is_online: bool) -> str:
        return json.dumps({"online": is_online, "alarms": [asdict(alarm) for alarm in self._standing if is_online]})

    def _note_absence(self, why: str) -> None:
        if not self._is_away:
            log.warning("the MQTT broker at %s:%d %s; trying again", self._broker.host, self._broker.port, why)
        self._is_away = True

    def _connected(self, client: Client, _data: Any, _flags: Any, reason: Any, _properties: Any) -> None:
        if reason.is_failure:
            self._note_absence(f"refuses the connection: {reason}")
            return
        self._is_away = False
        log.info("publishing to the MQTT broker at %s, under %s", self._broker.host, self._broker.prefix)
        self._publish_status(is_online=True)

    def _publish_status(self, is_online: bool) -> Any:
        return self._client.publish(self._topic("status"), self._status(is_online), _AT_LEAST_ONCE, retain=True)

    def decided(self, inspection: Inspection, frame: Frame | None) -> None:
        """One view of a part has a topic of its own, so that nobody takes it for the part's decision."""
        decision = inspection.decision
        topic = self._topic("view" if decision.view_of else "decision", decision.product)
        message = {"id": inspection.number} | asdict(decision) | {"boxes": json.loads(decision.boxes or "[]")}
        self._client.publish(topic, json.dumps(message), _AT_LEAST_ONCE)

    def alarm_changed(self, alarm: Alarm, standing: list[Alarm]) -> None:
        self._standing = standing
        self._client.publish(self._topic("alarm", alarm.product), json.dumps(asdict(alarm)), _AT_LEAST_ONCE)
        if self._client.is_connected():  # a queued one would come after the status of the next connection
            self._publish_status(is_online=True)

    @contextmanager
    def connected(self) -> Iterator[Self]:
        self._client.connect_async(self._broker.host, self._broker.port, _KEEPALIVE_SECONDS)
        self._client.loop_start()
        try:
            yield self
        finally:
            with suppress(RuntimeError, ValueError):  # the broker is away, and has sent the last will itself
                self._publish_status(is_online=False).wait_for_publish(_SECONDS_TO_SAY_GOODBYE)
            self._client.disconnect()
