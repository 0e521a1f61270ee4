"""From a worker's settings to its transport."""

import contextlib
from collections.abc import Callable, Iterator

from common import secret
from common.errors import UserError
from common.host import network
from common.settings import WorkerSettings
from kvtransfer import Buffer, Transport, Unavailable, hardware, registry
from kvtransfer.backend import Range


@contextlib.contextmanager
def explained() -> Iterator[None]:
    try:
        yield
    except Unavailable as error:
        raise UserError(str(error)) from None


def check_transport(settings: WorkerSettings) -> None:
    """Refuses what it can before a model is loaded for nothing."""
    for rank in settings.local_ranks:
        network.listen(settings.host, _port(settings, rank), "--transfer-port").close()
    with explained():
        cards = hardware.choose_cards(settings.ib_device, None)
        registry.plan(settings.transfer_backend, has_cards=bool(cards), require_rdma=settings.require_rdma)


def open_transport(
    settings: WorkerSettings,
    rank: int,
    buffer: Buffer,
    advertise_host: str,
    may_serve: Callable[[list[Range]], bool],
) -> Transport:
    with explained():
        return Transport(
            buffer,
            settings.transfer_backend,
            host=settings.host,
            advertise_host=advertise_host,
            port=_port(settings, rank),
            ib_device=settings.ib_device,
            require_rdma=settings.require_rdma,
            secret=secret.key(settings.cluster_secret, "transport"),
            may_serve=may_serve,
        )


def _port(settings: WorkerSettings, rank: int) -> int:
    return settings.transfer_port and settings.transfer_port + settings.local_ranks.index(rank)
