"""A coding agent's request with any value in any place is served or refused, and never crashes."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadbalancer.errors import ApiError
from tests.support.agents import claude_code, codex

WORDS = (
    "",
    "text",
    "user",
    "system",
    "assistant",
    "tool_use",
    "namespace",
    "custom",
    "reasoning",
    "kvbaton.1.é",
)
scalars = st.none() | st.booleans() | st.sampled_from([0, -1, 2**70, 1e400, *WORDS])
keys = st.sampled_from(["type", "text", "content", "name", "role", "tools", "source"])
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner), max_leaves=4
)


def places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize(("route", "client"), [("/v1/responses", codex), ("/v1/messages", claude_code)])
@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_request_gets_a_valid_reply_or_a_400(model, route, client, data):
    body = copy.deepcopy(client(1))
    found = list(places(body))
    holder, key = found[data.draw(st.integers(0, len(found) - 1))]
    holder[key] = data.draw(values)
    try:
        assert model.reply(route, body, "Hi")
    except ApiError as error:
        assert error.status == 400
