"""Chooses the proxy of Flower's HTTP client, which by itself would use one even for loopback."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from urllib.request import getproxies, proxy_bypass

import httpx

from fedrobust.compat.names import replaced
from fedrobust.core.errors import FedRobustError, require
from fedrobust.core.sockets import is_loopback


def proxy_for(address: str) -> httpx.Proxy | None:
    """The proxy that the environment sets for HTTPS to `host:port`. Loopback never has one."""
    host = address.rpartition(":")[0].strip("[]").lower()
    proxies = getproxies()
    url = proxies.get("https") or proxies.get("all")
    if not url or is_loopback(host) or proxy_bypass(address):
        return None
    # A proxy's URL can hold a password, so no message shows it.
    about = f"the proxy in HTTPS_PROXY or ALL_PROXY cannot be used for {address}"
    advice = f"or add {host} to NO_PROXY"
    try:
        proxy = httpx.Proxy(url if "://" in url else f"http://{url}")
    except (ValueError, httpx.InvalidURL):
        raise FedRobustError(f"{about}: give it as an http, https or socks5 URL, {advice}") from None
    is_socks = proxy.url.scheme.startswith("socks")
    require(not is_socks or find_spec("socksio"), f"{about}: for SOCKS, run `pip install socksio`, {advice}")
    return proxy


@contextmanager
def clients_for(address: str) -> Iterator[None]:
    """Give each HTTP client that is made here the proxy for that address, and none of the environment's others."""
    with replaced("httpx:Client", partial(httpx.Client, proxy=proxy_for(address), trust_env=False)):
        yield
