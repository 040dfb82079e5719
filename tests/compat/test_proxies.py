"""A proxy in the environment is used for other machines alone. No test here opens a connection."""

import os

import httpx
import pytest

from fedrobust import FedRobustError
from fedrobust.compat import proxies
from fedrobust.compat.supernode import SuperNode
from fedrobust.service import keys

REMOTE = "coordinator.invalid:9092"


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(proxies, "find_spec", lambda _: None)


@pytest.mark.parametrize("scheme", ["http", "https", "socks", "socks4", "socks5", "socks5h"])
@pytest.mark.parametrize("address", ["127.0.0.1:9092", "localhost:9092", "[::1]:9092"])
def test_loopback_has_no_proxy_of_any_scheme(monkeypatch, scheme, address):
    for name in ("ALL_PROXY", "HTTPS_PROXY", "HTTP_PROXY"):
        monkeypatch.setenv(name, f"{scheme}://127.0.0.1:9")
    assert proxies.proxy_for(address) is None


def test_a_node_on_loopback_starts_under_a_socks_proxy(monkeypatch, tmp_path):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:9")
    keys.write_certificate(tmp_path, "127.0.0.1")
    (certificate,) = (text for path in tmp_path.iterdir() if "BEGIN CERTIFICATE" in (text := path.read_text()))
    node = SuperNode("127.0.0.1:9092", certificate, keys.own_key(tmp_path))
    assert not node._client._client._mounts
    assert isinstance(httpx.Client, type)


def test_another_machine_is_reached_through_the_proxy_for_https_unless_it_is_excepted(monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:9")
    monkeypatch.setenv("HTTPS_PROXY", "127.0.0.1:3128")
    assert proxies.proxy_for(REMOTE).url == "http://127.0.0.1:3128"
    monkeypatch.setenv("NO_PROXY", "other.invalid,coordinator.invalid")
    assert proxies.proxy_for(REMOTE) is None


@pytest.mark.parametrize(("scheme", "advice"), [("socks5", "pip install socksio"), ("socks4", "https or socks5 URL")])
def test_a_proxy_that_cannot_be_used_is_named_without_its_password(monkeypatch, scheme, advice):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@127.0.0.1:9")
    with pytest.raises(FedRobustError, match=f"ALL_PROXY.*{advice}.*NO_PROXY") as caught:
        proxies.proxy_for(REMOTE)
    assert "secret" not in str(caught.value)
