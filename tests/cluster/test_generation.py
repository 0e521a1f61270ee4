"""Every option of an answer through a pair whose prefill worker has two ranks."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoTokenizer, RepetitionPenaltyLogitsProcessor

from tests.support.forked import ForkedServer
from tests.support.models import assert_greedy, oracle_logits
from tests.support.processes import eventually, joined

PROMPT = list(range(300, 341))
TEXT = "The baton passes from hand to hand"
ENDS = [2, 77]
TEMPLATE = (
    "{% if messages[0].role != 'user' %}{{ raise_exception('a user must begin') }}{% endif %}"
    "{{ greeting }}{{ messages[0].content }}"
)


@pytest.fixture(scope="module")
def fleet(talker, tmp_path_factory):
    (template := tmp_path_factory.mktemp("template") / "own.jinja").write_text(TEMPLATE)
    flags = "--model", talker, "--dtype", "float32", "--chunked-prefill-size", 24, "--disaggregate", "always"
    with ForkedServer("up", *flags, "--prefill-tp", 2, "--decode", 2, "--chat-template", template) as server:
        yield server.ready(timeout=200)


@pytest.fixture(scope="module")
def tokenizer(talker):
    return AutoTokenizer.from_pretrained(talker)


def post(server, route, **body):
    return server.http.post(route, json=body).raise_for_status().json()


def assert_alike(choices, expected):
    for choice, other in zip(choices, expected, strict=True):
        assert choice | {"logprobs": None} == other | {"logprobs": None}
        ours, theirs = choice["logprobs"], other["logprobs"]
        assert (ours["tokens"], ours["text_offset"]) == (theirs["tokens"], theirs["text_offset"])
        assert ours["token_logprobs"] == pytest.approx(theirs["token_logprobs"], abs=1e-3)


def test_a_batch_with_choices_and_scores_streams_what_it_answers(fleet, talker):
    options = {"n": 2, "echo": True, "logprobs": 2, "temperature": 1, "seed": 3}
    plain = fleet.complete([PROMPT, PROMPT[:1]], 6, **options)
    with fleet.stream([PROMPT, PROMPT[:1]], 6, **options) as events:
        assert_alike(joined(events), plain["choices"])
    assert (plain["usage"]["prompt_tokens"], plain["usage"]["completion_tokens"]) == (len(PROMPT) + 1, 24)
    for choice, prompt in zip(plain["choices"], [PROMPT, PROMPT, PROMPT[:1], PROMPT[:1]], strict=True):
        tokens = prompt + choice["token_ids"]
        expected = oracle_logits(talker, tokens[:-1]).log_softmax(1)[range(len(tokens) - 1), tokens[1:]]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected.tolist()], abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 3.0},
        {"frequency_penalty": 1.5},
        {"presence_penalty": 2},
        {"frequency_penalty": -0.5, "presence_penalty": 1, "repetition_penalty": 1.1},
    ],
)
def test_penalties_count_both_workers_tokens(fleet, talker, options):
    bias = dict.fromkeys([*PROMPT[:3], 900, 901, 902], 30)  # so that tokens do recur
    answer = fleet.tokens(PROMPT, 12, logit_bias=bias, **options)
    assert answer != fleet.tokens(PROMPT, 12, logit_bias=bias)
    repetition = RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
    for at, logits in enumerate(oracle_logits(talker, PROMPT + answer[:-1], len(answer))):
        logits = repetition(torch.tensor([PROMPT + answer[:at]]), logits[None].clone())[0]
        for token, count in Counter(answer[:at]).items():
            logits[token] -= count * options.get("frequency_penalty", 0) + options.get("presence_penalty", 0)
        logits[list(bias)] += 30
        assert logits.argmax() == answer[at]


@pytest.mark.parametrize(
    ("token", "options"), [(ENDS[0], {}), (ENDS[1], {}), (900, {"stop_token_ids": [900]})]
)
def test_each_end_token_stops_but_not_before_min_tokens(fleet, token, options):
    for least in (0, 1, 3):
        reply = fleet.complete(
            PROMPT, 9, ignore_eos=False, logit_bias={token: 100}, min_tokens=least, **options
        )
        [choice] = reply["choices"]
        assert (choice["token_ids"][least:], choice["finish_reason"]) == ([token], "stop")


def test_the_model_gives_the_defaults(fleet):
    unsaid = fleet.tokens(PROMPT, 8, temperature=None, seed=1)
    assert unsaid == fleet.tokens(PROMPT, 8, temperature=3.0, top_k=50, seed=1)
    assert unsaid != fleet.tokens(PROMPT, 8, temperature=3.0, top_k=-1, seed=1)
    assert unsaid != fleet.tokens(PROMPT, 8, temperature=1.0, seed=1)
    assert fleet.tokens(PROMPT, 8, temperature=None, min_p=1) == fleet.tokens(PROMPT, 8)


def test_the_operators_template_takes_variables_and_may_raise(fleet, tokenizer):
    messages = [{"role": "user", "content": TEXT}]
    reply = post(fleet, "/tokenize", messages=messages, chat_template_kwargs={"greeting": "Well: "})
    assert reply["tokens"] == tokenizer.encode(f"Well: {TEXT}")
    assert post(fleet, "/detokenize", tokens=reply["tokens"]) == {"prompt": f"Well: {TEXT}"}
    assert post(fleet, "/tokenize", prompt=TEXT)["count"] == len(tokenizer.encode(TEXT))
    refused = fleet.http.post("/v1/chat/completions", json={"messages": [{"role": "assistant"}]})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "messages")
    assert "a user must begin" in refused.text


def test_generate_has_sglangs_shapes(fleet, talker, tokenizer):
    prompt, greedy = tokenizer.encode(TEXT), {"temperature": 0, "max_new_tokens": 5}
    reply = post(fleet, "/generate", text=TEXT, sampling_params=greedy, lora_path=None, logprob_start_len=-1)
    assert_greedy(talker, prompt, answer := reply["output_ids"])
    assert reply["text"] == tokenizer.decode(answer)
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 5}
    assert (reply["meta_info"]["prompt_tokens"], reply["meta_info"]["completion_tokens"]) == (len(prompt), 5)

    scored, stopped = post(
        fleet, "/generate", input_ids=[prompt] * 2, rid=["a", "b"], logprob_start_len=2, top_logprobs_num=1,
        sampling_params=[greedy, greedy | {"stop_token_ids": answer[2:3]}], return_logprob=[True, False],
    )  # fmt: skip
    assert (stopped["meta_info"]["id"], stopped["output_ids"]) == ("b", answer[:3])
    assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": answer[2]}
    meta, tokens = scored["meta_info"], prompt + answer
    logprobs = oracle_logits(talker, tokens).log_softmax(1)
    expected = [
        [pytest.approx(logprobs[at - 1, tokens[at]].item(), abs=1e-3), tokens[at], None]
        for at in range(3, len(tokens))
    ]
    assert meta["input_token_logprobs"] + meta["output_token_logprobs"] == [
        [None, prompt[2], None],
        *expected,
    ]
    assert meta["output_top_logprobs"] == [[each] for each in expected[-5:]]

    body = {"text": [TEXT], "sampling_params": greedy, "stream": True}
    *lines, done = filter(None, fleet.http.post("/generate", json=body).text.split("\n"))
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert [chunk["output_ids"] for chunk in chunks] == [answer[:count] for count in range(1, 6)]
    assert (chunks[-1]["text"], chunks[-1]["index"], done) == (reply["text"], 0, "data: [DONE]")


def test_sglangs_other_routes(fleet, talker):
    for prefix in ("/", "/get_"):
        assert fleet.http.get(f"{prefix}model_info").json()["model_path"] == str(talker)
        info = fleet.http.get(f"{prefix}server_info").json()
        assert info["internal_states"][0] == info["decode"][0]["internal_states"][0]
        assert [each["tp_size"] for each in info["prefill"] + info["decode"]] == [2, 1, 1]
    assert fleet.http.get("/health_generate").status_code == 200

    def cached():
        return fleet.complete(PROMPT, 1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() == 32
    fleet.idle()
    assert fleet.http.post("/flush_cache").status_code == 200
    assert cached() == 0


def test_abort_ends_only_the_named_request(fleet):
    endless = {"max_new_tokens": 30_000, "ignore_eos": True}
    with ThreadPoolExecutor() as threads, fleet.stream(PROMPT, 30_000) as other:
        named = threads.submit(post, fleet, "/generate", text=TEXT, rid="mine", sampling_params=endless)
        eventually(lambda: fleet.cluster()["requests"] == 2)
        assert post(fleet, "/abort_request", rid="mine") == {"aborted": 1}
        assert named.result()["meta_info"]["finish_reason"] == {"type": "abort"}
        assert post(fleet, "/abort_request", abort_all=True) == {"aborted": 1}
        assert list(other)[-1]["error"]["code"] == "aborted"
    fleet.idle()


def test_a_worker_started_as_in_sglang_can_be_registered(tiny):
    flags = "--model-path", tiny, "--tp-size", 1, "--disaggregation-transfer-backend", "tcp"
    with ForkedServer("--disaggregation-mode=decode", *flags) as worker, ForkedServer("lb") as lb:
        assert lb.ready("/health").http.get("/ready").status_code == 503
        assert "no workers to find" in lb.output()
        for url in ("ftp://127.0.0.1", "worker", ""):
            assert lb.http.post("/register", json={"mode": "decode", "registry_url": url}).status_code == 400
        post(lb, "/register", mode="decode", registry_url=worker.url, bootstrap_port=None)
        assert_greedy(tiny, PROMPT, lb.ready().tokens(PROMPT, 3))
