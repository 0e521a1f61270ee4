"""Listening sockets, and the addresses that peers are given for them."""

import errno
import ipaddress
import logging
import socket

from common.errors import UserError

log = logging.getLogger(__name__)

LOOPBACK = "127.0.0.1"
WILDCARDS = {"0.0.0.0": LOOPBACK, "::": "::1"}


def listen(host: str, port: int, flag: str) -> socket.socket:
    """Port 0 takes a free one. `flag` is what sets this port."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=2048)
    except OverflowError:
        raise UserError(f"there is no port {port}. Lower {flag}.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise UserError(f"port {port} on {host} is taken. Stop what uses it, or set {flag}.") from None
        raise UserError(
            f"cannot listen on {host}:{port}: {error.strerror}. Check --host and {flag}."
        ) from None
    except (TypeError, ValueError):
        raise UserError(f"{host!r} is not a host name or an address. Check --host.") from None


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def address(scheme: str, host: str, port: int) -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(host, None))
    except (OSError, ValueError):
        return False


def local_url(listener: socket.socket) -> str:
    """How a process on this machine reaches an HTTP listener."""
    host = listener.getsockname()[0]
    return address("http", WILDCARDS.get(host, host), port_of(listener))


def advertised_host(host: str, advertise_host: str | None) -> str:
    if advertise_host or host not in WILDCARDS:
        return advertise_host or host
    name, family = socket.gethostname(), socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        found = str(socket.getaddrinfo(name, None, family)[0][4][0])
    except OSError:
        raise UserError(f"this machine's name, {name}, has no address. Set --advertise-host.") from None
    if ipaddress.ip_address(found).is_loopback:
        log.warning("%s resolves to %s, which other machines cannot reach: set --advertise-host", name, found)
    return found
