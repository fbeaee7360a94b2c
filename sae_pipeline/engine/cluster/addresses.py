"""This machine's network addresses."""

import socket

import psutil

from sae_pipeline.errors import ConfigError

DEFAULT_VARIABLE = "SAE_RENDEZVOUS"
"""`submit` sets it to this machine's address on the network of the job's other nodes."""
LOOPBACK = "127.0.0.1:0"


def listening_at(rendezvous: str) -> socket.socket:
    """On that one address. Its host may be the name of a network interface, and its port 0 for any that is free."""
    host, _, port = rendezvous.rpartition(":")
    of_interface = [each.address for each in psutil.net_if_addrs().get(host, ()) if each.family == socket.AF_INET]
    host = of_interface[0] if of_interface else host.strip("[]")
    try:
        family, _, _, _, address = socket.getaddrinfo(host, int(port), type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except OSError as error:
        raise ConfigError(
            f"cluster.rendezvous: {socket.gethostname()} cannot listen at {rendezvous} ({error.strerror}). "
            "Give one of its own addresses or interfaces, and a free port."
        ) from None


def own_address_towards(host: str) -> str:
    """The address that this machine would reach that host from. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def interface_towards(host: str) -> str | None:
    own = own_address_towards(host)
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if own in (each.address for each in addresses)), None)
