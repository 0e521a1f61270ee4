"""A Submit that cannot reach a worker whole is answered all the same."""

import asyncio
import contextlib

import pytest
from msgspec.structs import replace

from common import links
from common.messages import Failed, FromWorker, Job, Sampling, Submit, Tokens
from tests.support.forked import ForkedServer

JOB = Job("a", [1, 2, 3], 1)


@pytest.fixture(scope="module")
def address(tiny):
    with ForkedServer("decode", "--model", tiny) as worker:
        yield worker.ready().http.get("/info").json()["control"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"sampling": Sampling(temperature=101)}, "cannot decode"),
        ({"sampling": Sampling(seed=2**64)}, "cannot be encoded"),
        ({"cache_salt": "\ud800"}, "cannot be encoded"),
        ({"grammar": links.MAX_MESSAGE_BYTES}, "a worker accepts"),
    ],
)
def test_its_requests_fail_and_the_link_serves_on(address, changes, reason):
    async def exchange():
        with contextlib.closing(links.Link(address, FromWorker, None)) as link:
            link.send(Submit(replace(JOB, **changes), 3, choices={"a": 0, "b": 1}))
            link.send(Submit(replace(JOB, id=reason), 0))
            answers = [await link.receive()]
            while not isinstance(answers[-1], Tokens):
                answers.append(await link.receive())
            return [each for each in answers if isinstance(each, Failed)]

    changes = changes | {"grammar": "x" * changes.get("grammar", 0)}
    failures = asyncio.run(asyncio.wait_for(exchange(), 60))
    assert [(each.request, each.attempt) for each in failures] == [("a", 3), ("b", 3)]
    assert all(reason in each.reason and each.fault == "invalid_request" for each in failures)
