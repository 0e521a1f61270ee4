"""A profile for the planner, from what a cluster's workers have measured."""

from statistics import fmean

from msgspec.structs import astuple

from common.costs import Costs
from common.messages import RoleName
from common.profile import PROFILE_VERSION, Profile, WorkerProfile
from loadbalancer.errors import ApiError
from loadbalancer.routing.fleet import Worker
from loadbalancer.routing.router import Router


def profile_of(router: Router, exemplar: Worker) -> Profile:
    """Of the workers with its fingerprint. A role with none is given the other's."""
    roles: tuple[RoleName, ...] = "prefill", "decode"
    prefills, decodes = (router.fleet(role, exemplar.fingerprint) for role in roles)
    prefill, decode = (prefills or decodes)[0], decodes[0]
    prefill_costs, decode_costs = _mean(prefills), _mean(decodes)
    if _hardware(prefill) == _hardware(decode) and prefill_costs.knows_prompts:
        # Decode workers see few prompts, and mostly short ones.
        decode_costs = Costs(decode_costs.step, 0, 0, *astuple(decode_costs)[3:])
    prefill_costs, decode_costs = (
        prefill_costs.filled_from(decode_costs),
        decode_costs.filled_from(prefill_costs),
    )
    if not (
        decode_costs.knows_prompts
        and _mean(decodes).knows_streams
        and (decode_costs.knows_pulls or not prefills)
    ):
        raise ApiError(
            409, "the workers have not timed enough yet. Send some requests of mixed lengths first."
        )
    info = exemplar.info
    return Profile(
        PROFILE_VERSION,
        info.model,
        " and ".join(dict.fromkeys(map(_hardware, (prefill, decode)))),
        estimate=False,
        page_size=info.fingerprint.kv.page_size,
        kv_bytes_per_token=info.kv_bytes_per_token,
        prefill=_worker(prefill, prefill_costs),
        decode=_worker(decode, decode_costs),
    )


def _hardware(worker: Worker) -> str:
    return f"{len(worker.info.peer.transports)} {worker.info.device} ({worker.info.kernels})"


def _worker(worker: Worker, costs: Costs) -> WorkerProfile:
    info = worker.info
    devices = len(info.peer.transports)
    return WorkerProfile(
        devices, info.pool_tokens, info.max_model_len, info.chunk_size, info.max_running, costs
    )


def _mean(workers: list[Worker]) -> Costs:
    """Each term, over those that have measured it."""
    known = Costs()
    for worker in workers:
        known = known.filled_from(worker.status.costs)
    filled = [astuple(worker.status.costs.filled_from(known)) for worker in workers]
    return Costs(*map(fmean, zip(*filled, strict=True)))
