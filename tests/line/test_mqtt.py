"""MQTT, against a real Mosquitto on loopback."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from helpers import exposures, free_port, started, wait_for
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from fedrobust import FedRobustError
from fedrobust.line.mqtt import Broker

PASSWORD = "correct horse"


@pytest.mark.parametrize(
    ("address", "password", "cause"),
    [
        ("broker.invalid", None, "must look like"),
        ("mqtt://line:secret@127.0.0.1", None, "--mqtt_password_file"),
        ("mqtt://line@broker.invalid", "secret", "unencrypted"),
        ("mqtts://broker.invalid", "secret", "needs a user"),
        ("mqtts://broker.invalid/a/+", None, "cannot hold"),
        ("mqtts://broker.invalid:port", None, "is no address"),
    ],
)
def test_an_address_that_cannot_work_or_would_leak_the_password_is_refused(address, password, cause):
    with pytest.raises(FedRobustError, match=cause):
        Broker.of(address, password, None)


@pytest.fixture
def broker(tmp_path):
    """Its port, and a context in which it runs, with TLS and a password."""
    program = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
    if not (program and shutil.which("openssl")):
        pytest.skip("Mosquitto or openssl is not installed")
    port = free_port()
    made = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=broker -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [*made.split(), "-out", "cert.pem", "-keyout", "key.pem"], cwd=tmp_path, check=True, capture_output=True
    )
    subprocess.run(["mosquitto_passwd", "-b", "-c", "users", "line", PASSWORD], cwd=tmp_path, check=True)
    settings = f"listener {port} 127.0.0.1\ncertfile cert.pem\nkeyfile key.pem\npassword_file users\nuser root\n"
    (tmp_path / "mosquitto.conf").write_text(settings)

    @contextmanager
    def running():
        with subprocess.Popen([program, "-c", "mosquitto.conf"], cwd=tmp_path, stderr=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.terminate()

    return port, running


@contextmanager
def subscribed(port, folder):
    """Yields the topics and messages as they come."""
    heard, client = [], Client(CallbackAPIVersion.VERSION2)
    client.tls_set(str(folder / "cert.pem"))
    client.username_pw_set("line", PASSWORD)
    client.reconnect_delay_set(1, 1)
    client.on_connect = lambda *_: client.subscribe("#", 1)
    client.on_message = lambda _client, _data, message: heard.append((message.topic, json.loads(message.payload)))
    client.connect_async("127.0.0.1", port)
    client.loop_start()
    try:
        yield heard
    finally:
        client.disconnect()
        client.loop_stop()


@pytest.mark.slow
def test_decisions_alarms_and_the_last_will_are_published_and_no_broker_is_needed_to_decide(
    broker, line_model, lesson_run, tmp_path
):
    (port, running), http_port = broker, free_port()
    (tmp_path / "password").write_text(f"{PASSWORD}\n")
    flags = [
        "--product",
        "a/b#",
        line_model,
        "--output_dir",
        tmp_path / "line",
        "--port",
        http_port,
        "--idle_seconds",
        2,
    ]
    flags += ["--mqtt", f"mqtts://line@127.0.0.1:{port}/plant/1", "--mqtt_ca", tmp_path / "cert.pem"]
    frames = exposures((lesson_run / "plants/a/NG/n0.png").read_bytes())
    client = httpx.Client(base_url=f"http://127.0.0.1:{http_port}", trust_env=False)

    def decide():
        try:
            return client.post("/predict", content=next(frames), params={"product": "a/b#", "source": "<b>"}).json()
        except httpx.TransportError:
            return {}

    def hears(topic, **wanted):
        wait_for(lambda: any(t == topic and wanted.items() <= message.items() for t, message in heard), lambda: heard)

    with started("serve", *flags, "--mqtt_password_file", tmp_path / "password") as line:
        wait_for(lambda: decide().get("decision") == "defective", lambda: "no decision while the broker is away")
        with running():
            with subscribed(port, tmp_path) as heard:
                hears("plant/1/status", online=True)
                reply = decide()
                hears("plant/1/decision/a%2Fb%23", id=reply["id"], product="a/b#", source="<b>", boxes=reply["boxes"])
                hears("plant/1/alarm", cause="stopped", ended=None)
                line.kill()
                hears("plant/1/status", online=False)
            with subscribed(port, tmp_path) as heard:
                hears("plant/1/status", online=False)  # it is retained
