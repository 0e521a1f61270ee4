"""From a request's orders to jobs for the workers, within the request's budget."""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from common.messages import Job, Sampling
from loadbalancer.answers import Order, Served
from loadbalancer.api.options import Body, Options
from loadbalancer.budget import ANSWER_TOKENS, GRAMMAR_BYTES, LOGPROBS, Budget, reckon_json
from loadbalancer.errors import ApiError

Namer = Callable[[str, list[int]], list[int]]  # from a salt and a prompt to the names of its pages

# About what a load balancer keeps for each.
PROMPT_TOKEN_BYTES, PROMPT_SCORE_BYTES, ANSWER_BYTES, TOKEN_BYTES = 11, 16, 4096, 40
GRAMMAR_COPIES = 4  # of its source, on the way to the workers with each prompt


class Entry(NamedTuple):
    order: Order
    job: Job  # without its id
    page_names: list[int]

    def within(self, room: int) -> Job:
        """`room` is the longest answer that the workers can hold, or 0. It binds one that names no length."""
        job = self.job
        if self.order.options.max_tokens is None and 0 < room < job.max_tokens:
            job = replace(job, max_tokens=room)
        if job.sampling.min_tokens > job.max_tokens:
            message = f"min_tokens is over the answer's limit of {job.max_tokens}. Lower it."
            raise ApiError(400, message, "min_tokens")
        return job


class Batch(NamedTuple):
    entries: list[Entry]
    bytes: int  # of memory, for as long as it runs


def batch_of(orders: list[Order], request: Body, served: Served, namer: Namer, traceparent: str) -> Batch:
    longest, entries = _reckon(orders, served.budget), []
    shared: dict[int, Job] = {}  # a batch's prompts mostly have the very same options
    size = reckon_json(request.model_dump_json(exclude_defaults=True, warnings=False).encode(), Budget())
    for order in orders:
        served.budget.check()
        options, prompt = order.options, order.prompt
        if id(options) not in shared:
            shared[id(options)] = _job(options, served, constrained=bool(order.grammar.source))
        job = shared[id(options)]
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        asked = (
            min(longest, served.longest - len(prompt)) if options.max_tokens is None else options.max_tokens
        )
        job = replace(
            job,
            prompt=prompt,
            max_tokens=max(1, asked),
            sampling=replace(job.sampling, seed=seed),
            cache_salt=order.salt,
            traceparent=traceparent,
            grammar=order.grammar.source,
            grammar_bytes=order.grammar.bytes,
            top_scores=order.top_scores,
            score_from=order.score_from,
        )
        entries.append(Entry(order, job, namer(job.cache_salt, prompt)))
        size += len(prompt) * PROMPT_TOKEN_BYTES + order.prompt_scores_asked * PROMPT_SCORE_BYTES
        size += options.n * ANSWER_BYTES + len(job.grammar)
    return Batch(entries, size)


def _reckon(orders: list[Order], budget: Budget) -> int:
    """Returns the longest answer that is left for those that name no length."""
    open_answers = open_scores = 0
    for order in orders:
        options, scores = order.options, 0 if order.top_scores is None else order.top_scores + 1
        length = 1 if options.max_tokens is None else options.max_tokens
        budget.spend(LOGPROBS, options.n * (order.prompt_scores_asked + length * scores), "logprobs")
        budget.spend(ANSWER_TOKENS, options.n * length, "max_tokens")
        budget.spend(GRAMMAR_BYTES, GRAMMAR_COPIES * len(order.grammar.source))
        if options.max_tokens is None:
            open_answers, open_scores = open_answers + options.n, open_scores + options.n * scores
    return 1 + min(
        budget.left(ANSWER_TOKENS) // max(1, open_answers),
        budget.left(LOGPROBS) // open_scores if open_scores else ANSWER_TOKENS.most,
    )


def _job(options: Options, served: Served, *, constrained: bool) -> Job:
    served.known(list(options.logit_bias), "logit_bias")
    chosen = options.model_dump(include=set(Sampling.__struct_fields__), exclude_none=True)
    sampling = replace(served.text.files.sampling, **chosen)
    # Once a grammar is complete it allows nothing but the end.
    ends = frozenset() if options.ignore_eos and not constrained else served.text.end_tokens
    return Job(
        "", [], 0, replace(sampling, top_k=max(sampling.top_k, 0)), frozenset(options.stop_token_ids) | ends
    )
