"""Which workers serve a request. No I/O."""

import random
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from common.costs import Costs
from common.fingerprint import Fingerprint
from common.messages import Job, RoleName, Status, WorkerInfo
from common.settings import Disaggregate, Policy
from loadbalancer.errors import ApiError, overloaded, too_long, unavailable
from loadbalancer.routing.estimates import Estimates, PrefillEstimate, Targets
from loadbalancer.routing.fleet import Fleet, Worker
from loadbalancer.routing.placement import CachePlacement, Duplicate
from loadbalancer.routing.prefix_index import PrefixIndex

SMALL_FLEET = 16
SAMPLE = 6  # of a larger fleet, only so many are weighed, besides those that have cached the prompt


class Route(NamedTuple):
    prefill: Worker | None  # None if decode prefills the prompt itself
    decode: Worker | None  # None if only one token is wanted
    estimate: PrefillEstimate
    duplicate: Duplicate | None = None

    @property
    def prompt_worker(self) -> Worker:
        prompt_worker = self.prefill or self.decode
        assert prompt_worker
        return prompt_worker


class Router:
    def __init__(
        self, policy: Policy, disaggregate: Disaggregate, targets: Targets, rng: random.Random
    ) -> None:
        self.policy, self.disaggregate, self.targets, self._rng = policy, disaggregate, targets, rng
        self.workers: dict[str, Worker] = {}
        self.index = PrefixIndex()
        self._fleets: dict[tuple[str, str | None, bool], Fleet] = {}
        self._latest_costs: dict[str, Costs] = {}  # by fingerprint
        self._real_models: set[str] = set()  # that some worker has ever had a checkpoint's weights for
        self._picks, self._placement = 0, CachePlacement()

    def add(self, worker: Worker) -> None:
        self.workers[worker.id] = worker
        self.index.add(worker)
        if not worker.info.dummy:
            self._real_models.add(worker.info.model)
        self._fleets.clear()
        self.observe(worker, worker.status)

    def remove(self, worker: Worker) -> None:
        del self.workers[worker.id]
        self.index.remove(worker)
        self._fleets.clear()
        self._latest_costs.pop(worker.fingerprint, None)

    def observe(self, worker: Worker, status: Status) -> None:
        if (status.role, status.draining) != (worker.info.role, worker.status.draining):
            worker.info = replace(worker.info, role=status.role)
            self._fleets.clear()
        worker.status, worker.unreported = status, []
        known = self._latest_costs.get(worker.fingerprint, worker.costs)
        worker.costs = self._latest_costs[worker.fingerprint] = status.costs.filled_from(known)

    def fleet(self, role: RoleName, fingerprint: str | None = None, *, draining: bool = False) -> Fleet:
        if (key := (role, fingerprint, draining)) not in self._fleets:
            self._fleets[key] = Fleet(
                worker
                for worker in self.workers.values()
                if worker.info.role == role
                and fingerprint in (None, worker.fingerprint)
                and worker.status.draining == draining
                and not self.is_impostor(worker)
            )
        return self._fleets[key]

    def is_impostor(self, worker: Worker) -> bool:
        """Random weights under a real model's name get no traffic, even once its real workers are gone."""
        return worker.info.dummy and worker.info.model in self._real_models

    def serving(self) -> Fleet:
        """The decode workers that a request could go to now."""
        decodes = self.fleet("decode")
        if self.disaggregate != "always":
            return decodes
        if (key := ("paired", None, False)) not in self._fleets:
            reachable = self.fleet("prefill").meeting_points
            self._fleets[key] = Fleet(worker for worker in decodes if worker.meeting_points & reachable)
        return self._fleets[key]

    def exemplar(self, model: str | None) -> Worker:
        """A worker whose fingerprint, and so whose tokenizer, a new request should keep to."""
        names = sorted(self.fleet("decode").by_model)
        if not names:
            raise _no_decode()
        if model is None and len(names) == 1:
            model = names[0]
        if model not in names:
            problem = "name a model" if model is None else f"model {model[:200]!r} is not served here"
            raise ApiError(404, f"{problem}; choose from: {', '.join(names)}", "model", "model_not_found")
        if candidates := self.serving().by_model.get(model):
            return self._best(self._sample(candidates))
        raise _no_prefill()

    def successor(self, asked: WorkerInfo, fingerprint: str) -> Worker | None:
        """A worker that serves that model with another fingerprint; if possible, with the same tokenizer."""
        others = [
            each for each in self.serving().by_model.get(asked.model, ()) if each.fingerprint != fingerprint
        ]
        return min(
            others, key=lambda each: (not each.shares_tokenizer(asked), each.silent, each.load), default=None
        )

    def longest(self, fingerprint: str) -> int:
        """The most tokens that a prompt and its answer may have between them."""
        return max(self.fleet("decode", fingerprint).sizes, default=0)

    def room_after(self, prompt: int, fingerprint: str) -> int:
        """The longest answer that leaves every worker which can hold the prompt able to serve it."""
        return min(
            (size - prompt for size in self.fleet("decode", fingerprint).sizes if size > prompt), default=0
        )

    def route(
        self,
        job: Job,
        fingerprint: str,
        names: list[int],
        *,
        generated: int | None = None,
        alone: bool = False,
    ) -> Route:
        """`generated` is given for a retry, which no full queue refuses. `alone` keeps it to one worker."""
        prompt, total = len(job.prompt), len(job.prompt) + job.max_tokens
        fleet, others = self.fleet("decode", fingerprint), self.fleet("prefill", fingerprint)
        if generated is not None and not fleet:
            fleet = self.fleet("decode", fingerprint, draining=True)  # it may yet finish there
        _check_fits(job, fleet)
        estimates = Estimates(
            job,
            generated or 0,
            names,
            self.index,
            self.targets,
            page_size=fleet[0].info.fingerprint.kv.page_size,
            among=fleet.bits | others.bits,
            turn=self._picks,
            may_fetch=not alone,
        )
        decodes: list[Worker] = fleet
        prefills: list[Worker] = others
        if self.policy == "cache-aware" and (not others or fleet.common_points & others.common_points):
            decodes, prefills = (
                self._shortlist(fleet, total, estimates),
                self._shortlist(others, total, estimates),
            )
        decodes = [worker for worker in decodes if worker.info.max_tokens >= total]
        if generated is not None:  # it may have failed for want of pages that are stuck in quarantine
            clear = [each for each in decodes if each.tokens_besides(each.status.pages.quarantined) >= total]
            decodes = clear or decodes
        tokens = prompt + (generated or 0)
        prefills = [] if alone else self._prefills_for(tokens, prefills, decodes, bool(generated))
        if generated is None:
            decodes = _with_room(decodes, "decode")
            if prefills:
                reachable = _meeting_points(decodes)
                prefills = _with_room(
                    [each for each in prefills if each.meeting_points & reachable], "prefill"
                )
        route = self._choose(prefills, decodes, estimates, job.max_tokens - (generated or 0))
        for worker in filter(None, (route.prefill, route.decode)):
            worker.last_picked = self._picks = self._picks + 1
        if names and others and route.decode:
            pools = len(others) * others[0].info.pool_tokens, len(fleet) * route.decode.info.pool_tokens
            duplicate = self._placement.duplicate(route.prefill, route.decode, estimates, pools)
            return route._replace(duplicate=duplicate)
        return route

    def check_room(self) -> None:
        """Refuses, before it is even read, a request that no decode worker could queue."""
        if (decodes := self.fleet("decode")) and not any(worker.has_room for worker in decodes):
            raise _full("decode")

    def migration_target(self, source: Worker, job: Job, generated: int) -> Worker | None:
        """A worker that could pull this stream from `source`, and run it at once."""

        def welcomes(worker: Worker) -> bool:
            info, status = worker.info, worker.status
            coming = [*worker.queued.values(), *worker.unreported]
            return (
                worker.can_pull_from(source)
                and not worker.silent
                and info.max_tokens >= len(job.prompt) + job.max_tokens
                and worker.tokens_besides(status.pages.taken) - sum(coming) > len(job.prompt) + generated
                and status.running + len(coming) + status.others.waiting < info.max_running
            )

        candidates = list(filter(welcomes, self.fleet("decode")))
        return self._best(candidates) if candidates else None

    def why_unpaired(self, worker: Worker) -> str | None:
        """Set if it gets no traffic, or there are workers of the other role and it can pair with none."""
        if self.is_impostor(worker):
            return f"gets no traffic: it has dummy weights, and {worker.info.model} is a real model's name"
        other: RoleName = "decode" if worker.info.role == "prefill" else "prefill"
        others = self.fleet(other)
        if not others or any(worker.meeting_points & each.meeting_points for each in others):
            return None
        own: Fingerprint = worker.info.fingerprint
        differences = min((own.differences(each.info.fingerprint) for each in others), key=len)
        return f"pairs with no {other} worker: the nearest differs in {', '.join(differences) or 'transport'}"

    def paths(self, worker: Worker) -> dict[str, str]:
        """What has really carried KV between it and each of its peers. Its own reads come first."""
        pullers = (each for each in self.workers.values() if worker.id in each.status.paths)
        return {each.id: each.status.paths[worker.id] for each in pullers} | worker.status.paths

    def _choose(
        self, prefills: list[Worker], decodes: list[Worker], estimates: Estimates, wanted: int
    ) -> Route:
        """`wanted` is how many tokens."""
        if wanted > 1 and any(each.status.failing for each in decodes):
            # Under any --disaggregate: after a failed handoff, decode would compute the prompt anyway.
            prefills = [each for each in prefills if any(decode.can_pull_from(each) for decode in decodes)]
        if prefills:
            prefill = self._best(prefills, lambda each: estimates.prefill(each).cost)
            estimate = estimates.prefill(prefill)
            paired = [each for each in decodes if each.can_pull_from(prefill)]
            # A new decode worker times its first step after a handoff, which idle ones must not forestall.
            timed = all(each.status.costs.knows_streams or each.silent for each in paired)
            auto = self.disaggregate == "auto" and timed
            if not (
                unified := [each for each in decodes if auto and estimates.should_prefill(each, estimate)]
            ):
                return Route(
                    prefill, self._best(paired, estimates.handoff_cost) if wanted > 1 else None, estimate
                )
            decodes = unified
        decode = self._best(decodes, lambda each: estimates.prefill(each).cost + estimates.decode_cost(each))
        return Route(None, decode, estimates.prefill(decode))

    def _sample(self, fleet: Fleet) -> list[Worker]:
        return self._rng.choices(fleet, k=SAMPLE) if len(fleet) > SMALL_FLEET else fleet

    def _shortlist(self, fleet: Fleet, tokens: int, estimates: Estimates) -> list[Worker]:
        """A few workers against which nothing speaks, or else all."""
        if (sample := self._sample(fleet)) is fleet:
            return fleet
        return [
            each
            for each in estimates.best_cached(fleet.bits) + sample
            if each.has_room
            and not (each.silent or each.status.pages.quarantined)
            and each.info.max_tokens >= tokens
        ] or fleet

    def _prefills_for(
        self, tokens: int, prefills: list[Worker], decodes: list[Worker], begun: bool
    ) -> list[Worker]:
        if self.disaggregate == "never":
            return []
        reachable = _meeting_points(decodes)
        prefills = [worker for worker in prefills if worker.meeting_points & reachable]
        fitting = [worker for worker in prefills if worker.info.max_tokens >= tokens]
        if (
            fitting or self.disaggregate == "auto" or begun
        ):  # a stream under way is never lost to a preference
            return fitting
        if not prefills:
            raise _no_prefill()
        limit = max(worker.info.max_tokens for worker in prefills)
        raise too_long(
            f"the prompt has {tokens} tokens, but a prefill worker holds {limit}. Shorten the prompt."
        )

    def _best(self, candidates: list[Worker], seconds: Callable[[Worker], float] | None = None) -> Worker:
        # A frozen worker sheds its load, so it would otherwise look the best of all.
        candidates = [worker for worker in candidates if not worker.silent] or candidates
        match self.policy:
            case "cache-aware" if seconds:
                # Each round in which a worker is passed over counts for it, so a hot prefix spreads even
                # when there is no queue, and a worker that once measured slow is tried again.
                picks, round_, slack = self._picks, 2 * len(self.workers), self.targets.slack
                return min(
                    candidates,
                    key=lambda each: (
                        seconds(each) - (picks - each.last_picked) // round_ * slack,
                        each.last_picked,
                    ),
                )
            case "cache-aware" | "least-load":
                return min(candidates, key=lambda worker: (worker.load, worker.last_picked))
            case "round-robin":
                return min(candidates, key=lambda worker: worker.last_picked)
            case "random":
                return self._rng.choice(candidates)


def _meeting_points(workers: list[Worker]) -> set[str]:
    return {point for worker in workers for point in worker.meeting_points}


def _with_room(workers: list[Worker], role: RoleName) -> list[Worker]:
    if open_ones := [worker for worker in workers if worker.has_room]:
        return open_ones
    raise _full(role)


def _check_fits(job: Job, decodes: Fleet) -> None:
    if not decodes:
        raise _no_decode()
    prompt, total = len(job.prompt), len(job.prompt) + job.max_tokens
    if total > (limit := max(decodes.sizes)):
        by_pool = all(worker.info.max_model_len > limit for worker in decodes)
        raise too_long(
            f"the prompt's {prompt} tokens and max_tokens of {job.max_tokens} come to {total}, but "
            f"{'the KV pool holds' if by_pool else 'the context is'} {limit} tokens. "
            "Shorten the prompt, or lower max_tokens."
        )


def _full(role: RoleName) -> ApiError:
    return overloaded(f"the {role} workers' queues are full")


def _no_decode() -> ApiError:
    return unavailable("no decode worker is ready")


def _no_prefill() -> ApiError:
    return unavailable("no prefill worker is ready for this model, and --disaggregate is 'always'")
