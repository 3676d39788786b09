"""From what --port and --only say to ports and boards."""

import contextlib
import os
from collections.abc import Collection, Sequence

from espflock.cluster import discovery
from espflock.cluster.cluster import Cluster
from espflock.devices import names, network
from espflock.devices.known import known_ports, remember_port, remembered_port
from espflock.devices.ports import port_named
from espflock.errors import UserError
from espflock.progress import Observer


def locate(words: Sequence[str]) -> list[str]:
    """Each word is a port, a board's name or its MAC. The list has no port twice.

    Whoever opens one of these ports passes it to `check_board`, with the MAC that answers there.
    """
    macs = {word: mac for word in words if (mac := board_meant(word))}
    if not all(map(remembered_port, macs.values())):
        _ask_known_ports(skipped=ports_of(words))
    ports: dict[str, str] = {}
    for word in words:
        if word not in macs:
            ports.setdefault(word, word)
        elif port := remembered_port(macs[word]):
            ports[port] = port
        else:
            raise UserError(_absence(macs[word]))
    return list(ports.values())


def macs_meant(words: Sequence[str]) -> list[str]:
    """Each word is a board's name or MAC, a cluster's name, or several of those with commas between."""
    macs = []
    for word in ",".join([words] if isinstance(words, str) else words).split(",") if words else ():
        word = word.strip()
        meant = [mac] if (mac := names.mac_of(word)) else network.members().get(word.casefold())
        if not meant:
            raise UserError(
                f"{names.unknown_name(word)}\n--only takes boards' names or MACs, which `espflock discover` "
                "lists, or a name from `espflock flash --cluster`."
            )
        macs += meant
    return list(dict.fromkeys(macs))


def ports_among(macs: Sequence[str], given: Sequence[str]) -> list[str]:
    """Those boards' own ports. If any ports are `given`, each must be one of them."""
    ports, devices = locate(macs), [port_named(port) for port in locate(given)]
    for mac, port in zip(macs, ports, strict=True):
        if devices and port_named(port) not in devices:
            raise UserError(f"Board {names.shown(mac)} is on {port}, which --port omits. Leave --port out.")
    return ports


def board_meant(word: str) -> str | None:
    """The MAC, or None for a port. On a PC where boards have names, a mistyped one is refused here."""
    mac = names.mac_of(word)
    if not (mac or names.objection(word) or os.path.lexists(word)) and names.names():
        raise UserError(f"Cannot open {word}: there is no such port. {names.unknown_name(word)}")
    return mac


def ports_of(words: Sequence[str]) -> list[str]:
    """Where the boards among these words are now, as far as that is known without opening a port."""
    return [port for word in words if (mac := names.mac_of(word)) and (port := remembered_port(mac))]


def _ask_known_ports(skipped: Collection[str]) -> None:
    """Only those that a command without --port would open. One that is in use is passed over."""
    with Cluster([], Observer(), reserves=False) as cluster:
        cluster.find_ports = lambda: [port for port in known_ports() if port not in skipped]
        cluster.start_afresh()
        if cluster.gateways:
            with contextlib.suppress(UserError):
                discovery.discover(cluster, expected=1)
        for console, gateway in cluster.gateways.items():
            if gateway.mac:
                remember_port(gateway.mac.hex(":"), console.device)


def _absence(mac: str) -> str:
    name = names.given_name(mac)
    return (
        f"Board {name or mac} is not on USB, as far as this PC knows. Plug it in, or leave out --port "
        "to reach it through another board.\nIf it is plugged in, give its port: a USB chip without a serial "
        f"number is forgotten when it is unplugged. `espflock name PORT {name or 'NAME'}` records the port."
    )
