"""Finds backends by name, and opens those that a choice stands for."""

import logging
from collections.abc import Callable
from importlib.metadata import EntryPoint, entry_points

from kvtransfer import hardware
from kvtransfer.backend import Backend, Options, Unavailable
from kvtransfer.buffers import Buffer

log = logging.getLogger(__name__)

GROUP = "kvtransfer.backends"
# Best first: each one's factory in kvtransfer.backends, and whether it can use an RDMA card.
BUILT_IN = {
    "shm": ("shm:ShmBackend", False),
    "mooncake": ("mooncake:MooncakeBackend", True),
    "nixl": ("nixl:NixlBackend", True),
    "tcp": ("tcp:TcpBackend", False),
}
RDMA = tuple(name for name, (_, rdma) in BUILT_IN.items() if rdma)
_OURS = {name: EntryPoint(name, f"{GROUP}.{factory}", GROUP) for name, (factory, _) in BUILT_IN.items()}
NO_CARD = "no RDMA device is up and accessible (`kvbaton doctor` says more)"


def known_backends() -> dict[str, EntryPoint]:
    """It reads every installed package's metadata."""
    return _OURS | {point.name: point for point in entry_points(group=GROUP) if point.name not in _OURS}


def plan(choice: str, *, has_cards: bool, require_rdma: bool) -> list[str]:
    """The backends that it stands for. Raises Unavailable for whatever can be known without opening one."""
    if choice != "auto" and choice not in (known := known_backends()):
        raise Unavailable(f"there is no transfer backend {choice!r}. Choose from: auto, {', '.join(known)}.")
    if require_rdma and choice in BUILT_IN and choice not in RDMA:
        raise Unavailable(f"RDMA is required, and {choice} never uses it. Choose {', '.join(RDMA)} or auto.")
    if require_rdma and not has_cards:
        raise Unavailable(f"RDMA is required, but {NO_CARD}. Mend that, or do not require it.")
    if choice != "auto":
        return [choice]
    # Without a card the RDMA ones are slower than tcp.
    return list(RDMA) if require_rdma else [name for name in BUILT_IN if has_cards or name not in RDMA]


def _reaching_beyond(host: str, *, for_rdma: bool) -> dict[str, str]:
    """The backends that strangers could reach where `host` is not, each with the cause and the cure."""
    reasons = {}
    if not hardware.is_everywhere(host):
        reasons["mooncake"] = (
            f"it would listen on every interface, not only on {host}. "
            "To allow that, choose it by name, or listen on 0.0.0.0."
        )
    if hardware.is_loopback(host) and not for_rdma:
        reasons["nixl"] = (
            f"it would serve the RDMA network, not only {host}. To allow that, choose it by name."
        )
    return reasons


def open_backends(
    choice: str, buffer: Buffer, options: Options, *, require_rdma: bool, expect_rdma: bool
) -> dict[str, Backend]:
    """Best first. Warns once if RDMA was asked for, or is there, and yet goes unused."""
    backends: dict[str, Backend] = {}
    failures: dict[str, str] = {}
    unasked = _reaching_beyond(options.host, for_rdma=require_rdma or expect_rdma) if choice == "auto" else {}
    for name in plan(choice, has_cards=bool(options.cards), require_rdma=require_rdma):
        try:
            if name in unasked:
                raise Unavailable(unasked[name])
            backend = _factory(name)(buffer, options)
            if require_rdma and not is_rdma(backend.path):
                backend.close()
                raise Unavailable(f"RDMA is required, but it would use {backend.path}.")
            backends[name] = backend
        except Unavailable as error:
            failures[name] = f"{name}: {error}"
    if not backends or (choice == "auto" and "tcp" in failures):
        for backend in backends.values():
            backend.close()
        raise Unavailable(" ".join(failures.values()))

    paths = [backend.path for backend in backends.values()]
    could_use_rdma = choice == "auto" and options.cards and any(name not in unasked for name in RDMA)
    if (expect_rdma or choice in RDMA or could_use_rdma) and not any(map(is_rdma, paths)):
        causes = [failures.pop(name) for name in RDMA if name in failures] if options.cards else [NO_CARD]
        cause = " ".join(causes) or "that backend was chosen"
        log.warning("using %s, not RDMA: %s", " and ".join(paths), cause)
    if buffer.gpu is not None and "shm" in failures:
        log.warning("peers on this host get %s, not CUDA IPC. %s", " or ".join(paths), failures.pop("shm"))
    for failure in failures.values():
        log.info("left out %s", failure)
    return backends


def is_rdma(path: str) -> bool:
    return path.endswith("/rdma")


def _factory(name: str) -> Callable[[Buffer, Options], Backend]:
    try:
        factory: Callable[[Buffer, Options], Backend] = (_OURS.get(name) or known_backends()[name]).load()
    except (ImportError, AttributeError) as error:
        raise Unavailable(f"it does not load: {error}. Reinstall the package that adds it.") from None
    return factory
