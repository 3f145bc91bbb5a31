"""Which network addresses a job listens on."""

import errno
import ipaddress
import socket

from meshwright.distributed.clusters import LOOPBACK
from meshwright.model.errors import MeshwrightError


def split(address: object) -> tuple[str, int]:
    host, _, port = str(address).rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 65536):
        raise MeshwrightError(
            f"the coordinator's address is {address!r}",
            'give rank 0\'s host and a free port, as in "node1:29500"',
        )
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    """By its spelling alone: a host's own name may resolve to loopback and yet serve others."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def for_cpu_collectives(coordinator: str) -> str | None:
    """The address that gloo should listen on, or None where the host's name will do."""
    host, port = split(coordinator)
    if is_loopback(host):
        return LOOPBACK
    try:
        if not is_loopback(socket.gethostbyname(socket.gethostname())):
            return None
    except OSError:
        pass  # a name that does not resolve is of no more use than loopback
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((host, port))  # picks a route, and sends nothing
            return probe.getsockname()[0]
    except OSError:
        return None


def require_free(coordinator: str) -> None:
    """gRPC would share the port with another job's coordinator, or crash on any other server."""
    host, port = split(coordinator)
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK if is_loopback(host) else "", port))
        except OSError as error:
            why = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise MeshwrightError(
                f"rank 0 cannot listen on port {port}: {why}",
                "name another port in coordinator_address, JAX_COORDINATOR_ADDRESS or "
                "JAX_COORDINATOR_PORT",
            ) from None
