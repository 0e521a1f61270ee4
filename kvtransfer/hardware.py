"""What Linux says of this machine: its RDMA ports, how near they are to a GPU, and who shares it."""

import ipaddress
import os
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from kvtransfer.backend import Unavailable

ROOT = Path("/")
DMA_BUF = "dma-buf"


class Card(NamedTuple):
    """One port of an RDMA device."""

    device: str
    port: int
    state: str  # ACTIVE when its link is up
    link_layer: str
    gigabits: float
    accessible: bool  # a container can list a device that it may not open

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def usable(self) -> bool:
        return self.state == "ACTIVE" and self.accessible


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def list_cards() -> list[Card]:
    openable = {
        read_text(node / "ibdev")
        for node in ROOT.glob("sys/class/infiniband_verbs/uverbs*")
        if os.access(ROOT / "dev/infiniband" / node.name, os.R_OK | os.W_OK)
    }
    return [
        Card(
            device=port.parents[1].name,
            port=int(port.name),
            state=read_text(port / "state").rpartition(" ")[2],
            link_layer=read_text(port / "link_layer"),
            gigabits=float(read_text(port / "rate").partition(" ")[0] or 0),
            accessible=port.parents[1].name in openable,
        )
        for port in sorted(ROOT.glob("sys/class/infiniband/*/ports/*"))
    ]


def choose_cards(wanted: str | None, gpu_bus_id: str | None) -> list[Card]:
    """`wanted` is `all`, or names with commas between. Without it, a GPU gets the nearest cards."""
    usable = [card for card in list_cards() if card.usable]
    if not usable or wanted == "all" or not (wanted or gpu_bus_id):
        return usable
    if wanted:
        names = wanted.replace(",", " ").split()
        known = {name for card in usable for name in (card.device, card.name)}
        if missing := [name for name in names if name not in known]:
            found = ", ".join(card.name for card in usable)
            raise Unavailable(f"RDMA device {missing[0]} is absent or down. Choose from: {found}.")
        return [card for card in usable if card.device in names or card.name in names]
    gpu = ROOT / "sys/bus/pci/devices" / str(gpu_bus_id)
    nearness = {card: _nearness(gpu, card) for card in usable}
    return [card for card in usable if nearness[card] == max(nearness.values())]


def _nearness(gpu: Path, card: Card) -> tuple[int, bool]:
    """How far down the PCI tree the two share a path, and then whether they share a socket."""
    device = ROOT / "sys/class/infiniband" / card.device / "device"
    shared = Path(os.path.commonpath([gpu.resolve(), device.resolve()]))
    return len(shared.parts), read_text(gpu / "numa_node") == read_text(device / "numa_node")


def gpu_direct() -> str | None:
    """How RDMA cards reach GPU memory, if they do: through the kernel module of that name, or DMA_BUF."""
    for module in ("nvidia_peermem", "nv_peer_mem"):
        if (ROOT / "sys/module" / module).exists():
            return module
    return DMA_BUF if "Open Kernel Module" in read_text(ROOT / "proc/driver/nvidia/version") else None


def neighbourhood() -> str:
    """Equal for processes that see one another's ids, on one running kernel, and as one user."""
    boot = read_text(Path("/proc/sys/kernel/random/boot_id"))
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}/{os.getuid()}" if boot else ""


def interface_of(host: str) -> str | None:
    """The network interface that has this address."""
    wanted = {"127.0.0.1"} if is_loopback(host) else set(map(str, _addresses(host)))
    for name, addresses in psutil.net_if_addrs().items():
        if wanted & {each.address for each in addresses}:
            return name
    return None


def is_loopback(host: str) -> bool:
    return {address.is_loopback for address in _addresses(host)} == {True}


def is_everywhere(host: str) -> bool:
    """Whether listening on it means listening on every interface."""
    return not host or any(address.is_unspecified for address in _addresses(host))


def _addresses(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    try:
        return [ipaddress.ip_address(found[4][0]) for found in socket.getaddrinfo(host, None)]
    except (OSError, ValueError):
        return []
