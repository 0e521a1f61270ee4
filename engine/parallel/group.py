"""The sums and gathers between ranks: NCCL on GPUs, and gloo on CPUs."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, distributed
from torch.nn import functional

from common.errors import UserError
from common.host import network
from common.settings import WorkerSettings
from engine.parallel.shard import Shard
from kvtransfer import hardware

# One node may download for this long while the others wait. The links between ranks notice a dead one.
PATIENCE = timedelta(hours=6)

Item = TypeVar("Item")
Adder = Callable[[Tensor], Tensor]  # as `Group.sum`


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UserError(
            f"the ranks cannot reach each other: {str(error).splitlines()[0][:300]}\n"
            "If no rank died, check --advertise-host, NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME."
        ) from None


class Group(NamedTuple):
    shard: Shard
    device: torch.device
    in_order: bool = False  # the libraries add in an order that follows a tensor's size
    adders: Mapping[tuple[torch.dtype, tuple[int, ...]], Adder] = {}  # by shape, where one beats the library

    def sum(self, x: Tensor) -> Tensor:
        """May overwrite `x`."""
        if self.adders and (adder := self.adders.get((x.dtype, x.shape))):
            return adder(x)
        if self.in_order and self.shard.size > 2 and x.is_floating_point():  # two add alike in any order
            first, *others = self._gather(x)
            return x.copy_(sum(others, first.float()))
        if self.shard.size > 1:
            with _explained():
                distributed.all_reduce(x)
        return x

    def gather_objects(self, ours: Item) -> list[Item]:
        """Every rank's. It is slow, and only for a worker's start."""
        gathered = [ours] * self.shard.size
        if self.shard.size > 1:
            with _explained():
                distributed.all_gather_object(gathered, ours)
        return gathered

    def embed(self, tokens: Tensor, vocabulary: int, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        """`look_up` has only this rank's rows."""
        if self.shard.size == 1:
            return look_up(tokens)
        ours = self.shard.share(vocabulary)
        within = tokens.clamp(ours.start, ours.stop - 1)
        return self.sum(look_up(within - ours.start).masked_fill_((within != tokens)[:, None], 0))

    def join_columns(self, ours: Tensor, total: int) -> Tensor:
        size = self.shard.size
        if size == 1:
            return ours
        parts = self._gather(functional.pad(ours, (0, -(-total // size) - ours.shape[1])))
        shares = (Shard(rank, size).share(total) for rank in range(size))
        widths = (each.stop - each.start for each in shares)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)

    def _gather(self, ours: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(ours) for _ in range(self.shard.size)]
        with _explained():
            distributed.all_gather(parts, ours)
        return parts


class Rehearsal(Group):
    """One rank without the others. Its tensors have the shapes that they would have, but no meaning."""

    def sum(self, x: Tensor) -> Tensor:
        return x

    def gather_objects(self, ours: Item) -> list[Item]:
        return [ours]

    def _gather(self, ours: Tensor) -> list[Tensor]:
        return [ours] * self.shard.size


ALONE = Group(Shard(), torch.device("cpu"))


class Meeting(NamedTuple):
    """How one rank finds the others, through a store that rank 0 serves."""

    shard: Shard
    own_host: str
    store_host: str
    store_port: int
    listener: socket.socket | None  # rank 0's, or torch would listen on every interface

    @classmethod
    def of(
        cls, settings: WorkerSettings, rank: int, host: str, port: int, listener: socket.socket | None = None
    ) -> "Meeting":
        """The ranks of one node keep to loopback."""
        assert settings.dist_init_addr
        host = host if settings.nnodes > 1 else network.LOOPBACK
        store_host = settings.dist_init_addr[0] if rank else host
        return cls(Shard(rank, settings.tp), host, store_host, port, listener)

    def attend(self, device: torch.device, *, in_order: bool = False) -> Group:
        # Left alone, both libraries guess from the machine's name or from the order of its interfaces.
        if interface := hardware.interface_of(self.own_host):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        with _explained():
            store = distributed.TCPStore(  # type: ignore[attr-defined]
                self.store_host,
                self.store_port,
                self.shard.size,
                is_master=self.listener is not None,
                timeout=PATIENCE,
                master_listen_fd=self.listener.detach() if self.listener else None,
            )
            distributed.init_process_group(
                "nccl" if device.type == "cuda" else "gloo",
                store=store,
                rank=self.shard.rank,
                world_size=self.shard.size,
                timeout=PATIENCE,
                device_id=device if device.type == "cuda" else None,
            )
        return Group(self.shard, device, in_order)
