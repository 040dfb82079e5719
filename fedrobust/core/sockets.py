"""The one port that a command listens on."""

import ipaddress
import socket

from fedrobust.core.errors import FedRobustError


def bound(host: str, port: int) -> socket.socket:
    """Not listening yet, so that a caller is refused and not left waiting while a model loads."""
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except OSError as error:
        listener.close()
        raise FedRobustError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return listener


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
