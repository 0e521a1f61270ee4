"""Every command's flags: their spellings, checks and help. Defaults are in common/settings.py."""

import argparse
import os
from functools import partial
from typing import Any

from common.errors import UserError
from common.flags import (
    BENCH_PORT,
    Extend,
    Flag,
    OneOf,
    Several,
    between,
    count,
    duration,
    fraction,
    host,
    host_and_port,
    key,
    long_key,
    origins,
    port,
    prefill_urls,
    ranks,
    seconds,
    sizes,
    switch,
    url,
    urls,
)
from common.settings import BalancerSettings, Settings, WorkerSettings
from kvbaton.bench.flags import BENCH_SERVE
from kvbaton.plan.flags import PLAN

# With SGLang's and vLLM's names for each.
tool_formats = OneOf(
    *("auto", "hermes", "llama3", "mistral", "deepseek"),
    aliases={"qwen": "hermes", "qwen25": "hermes", "llama3_json": "llama3"}
    | dict.fromkeys(("deepseekv3", "deepseekv31", "deepseek_v3", "deepseek_v31"), "deepseek"),
)
reasoning_formats = OneOf(
    *("auto", "think", "none"),
    aliases=dict.fromkeys(("deepseek-r1", "deepseek-v3", "deepseek_r1", "qwen3", "qwen3-thinking"), "think"),
)

BACKENDS = "auto, shm, mooncake, nixl, tcp, or one that a package adds"
RDMA = [
    Flag("--ib-device --disaggregation-ib-device", str, "RDMA devices, or all (default: a GPU's nearest)"),
    Flag("--require-rdma", switch, "refuse to start unless RDMA will carry the KV"),
]
ETCD = [
    Flag("--etcd", urls, "etcd's endpoints"),
    Flag("--etcd-ca-file", str, "the authority that signed etcd's certificate (default: the system's)"),
    Flag("--etcd-cert-file", str, "a client certificate for etcd"),
    Flag("--etcd-key-file", str, "that certificate's key"),
    Flag("--etcd-user", str, "a user of etcd"),
    Flag("--etcd-password", lambda text: text.rstrip("\r\n"), "that user's password"),
]
SERVER = [
    Flag("--host", host, "the address to listen on"),
    Flag("--port", port, "the HTTP port; 0 takes a free one"),
    *ETCD,
    Flag("--etcd-prefix", str, "keeps apart the clusters that share one etcd"),
    Flag("--cluster-secret", long_key, "authenticates a cluster's processes to each other"),
    Flag("--no-cluster-secret", switch, "run without one, even beyond loopback"),
    Flag("--max-queued-requests", count, "requests that may wait here; more get a 429"),
    Flag("--drain-timeout", seconds, "how long streams have to finish or move after SIGTERM"),
    Flag("--log-level", OneOf("debug", "info", "warning", "error"), "the least that is logged"),
    Flag("--log-format", OneOf("text", "json"), "how lines are logged"),
    Flag("--otlp-endpoint", url, "an OpenTelemetry collector's HTTP address, for traces"),
]
ENGINE = [
    Flag("--model --model-path", str, "a name on the Hugging Face hub, or a folder"),
    Flag("--served-model-name", str, "the name that clients use (default: --model as typed)"),
    Flag("--revision", str, "a branch, tag or commit on the hub"),
    Flag("--load-format", OneOf("auto", "safetensors", "dummy"), "dummy makes seeded random weights"),
    Flag("--dtype", OneOf("auto", "bfloat16", "float16", "float32"), "of the weights and the KV cache"),
    Flag("--quantization", OneOf("auto", "int8", "fp8"), "8-bit weights; auto follows the checkpoint"),
    Flag("--kv-cache-dtype", OneOf("auto", "fp8", aliases={"fp8_e4m3": "fp8"}), "auto follows --dtype"),
    Flag("--device", OneOf("auto", "cpu", "cuda"), "auto takes a GPU if there is one"),
    Flag("--kernels", str, "auto, torch, triton, or cpu- and an instruction set"),
    Flag(
        "--deterministic --enable-deterministic-inference",
        switch,
        "logits do not depend on batching, chunking, caching or failover",
    ),
    Flag("--threads", between(1, 4096), "compute threads for each rank (default: its share of the cores)"),
    Flag("--max-model-len --context-length", count, "the most tokens in a prompt and its answer"),
    Flag("--kv-cache-tokens --max-total-tokens", count, "the KV pool's size (default: from memory)"),
    Flag("--mem-fraction-static", fraction, "the share of a device's memory for weights and KV pools"),
    Flag("--page-size", between(1, 4096), "tokens in a page of KV"),
    Flag("--chunked-prefill-size", count, "prompt tokens in a step (default: 512 on a CPU, 8192 on a GPU)"),
    Flag("--max-running-requests", between(1, 4096), "sequences in a step"),
    Flag(
        "--transfer-backend --disaggregation-transfer-backend", str.lower, f"what carries the KV: {BACKENDS}"
    ),
    *RDMA,
    Flag("--advertise-host", host, "the address that peers use (default: --host, or this machine's)"),
    Flag("--watchdog-timeout", count, "a worker exits if one step takes this many seconds"),
    Flag(
        "--tp --tp-size --tensor-parallel-size",
        ranks,
        "tensor-parallel ranks in a worker, over all its nodes",
    ),
]
ONE_WORKER = [
    Flag(
        "--disaggregation-mode", OneOf("prefill", "decode"), "as in SGLang; it can stand in for the command"
    ),
    Flag("--control-port --disaggregation-bootstrap-port", port, "for control messages; 0 takes a free one"),
    Flag("--transfer-port", port, "the port that KV is read from; 0 takes a free one"),
    Flag("--workers-per-device", count, "how many workers divide this device's memory"),
    Flag("--nnodes", ranks, "how many machines this worker's ranks are spread over"),
    Flag("--node-rank", between(0, 1023), "which of them this is, from 0"),
    Flag(
        "--dist-init-addr --nccl-init-addr",
        partial(host_and_port, default=None),
        "HOST:PORT of node 0, where the nodes meet",
    ),
]
ROUTING = [
    Flag("--disaggregate", OneOf("auto", "always", "never"), "whether prompts go through a prefill worker"),
    Flag(
        "--policy",
        OneOf(
            *("cache-aware", "least-load", "round-robin", "random"),
            aliases={"cache_aware": "cache-aware", "round_robin": "round-robin"},
        ),
        "how workers are picked",
    ),
    Flag("--ttft-slo", duration, "the target for a first token, in seconds"),
    Flag("--itl-slo", duration, "the target for the longest pause in a stream, in seconds"),
    Flag("--auto-balance", switch, "change workers' roles as the traffic shifts"),
    Flag("--failover-timeout", seconds, "how long a request that has lost its last worker waits for another"),
    Flag("--chat-template", str, "a Jinja file to use in place of the model's"),
    Flag("--tool-call-parser", tool_formats, "how the model writes tool calls; auto asks its template"),
    Flag("--reasoning-parser", reasoning_formats, "whether <think> text becomes reasoning_content"),
    Flag("--log-prompts", switch, "log each request's prompt"),
    Flag("--request-memory", between(1, 1 << 20), "the MiB that all requests may hold together"),
    Flag("--allowed-origins", origins, "the web origins whose pages may call the API, or * (default: none)"),
    Flag("--api-key", key, "the bearer token for inference, which cannot change the cluster"),
    Flag(
        "--admin-key",
        key,
        "the bearer token for changing and viewing the cluster; only a server on loopback with no keys "
        "can be changed without one",
    ),
]
STATIC_WORKERS = [
    Flag("--prefill", prefill_urls, "the URLs of prefill workers; SGLang's port may follow each"),
    Flag("--decode", urls, "the URLs of decode workers"),
    Flag("--wait-for-workers", between(0, 2**31 - 1), "/ready fails until this many have joined"),
]
FLEET = [
    Flag("--prefill", between(0, 1024), "how many prefill workers; 0 makes an ordinary server", 1),
    Flag("--decode", between(1, 1024), "how many decode workers", 1),
    Flag("--prefill-tp", ranks, "ranks in each prefill worker (default: --tp)"),
    Flag("--decode-tp", ranks, "ranks in each decode worker (default: --tp)"),
]
STATUS = [
    Flag("--url", url, "the load balancer", "http://127.0.0.1:8000"),
    Flag("--watch", switch, "refresh every second", False),
    Flag("--json", switch, "print /cluster as JSON", False),
    Flag("--admin-key", key, "the load balancer's admin key, if it has one"),
    Flag("--api-key", key, "its API key, which is enough if it has no admin key"),
]
BENCH_TRANSFER = [
    Flag("--backend", Several(str.lower, "NAME"), f"{BACKENDS} (default: each that loads)"),
    Flag("--listen", host_and_port, f"be the source, at HOST or HOST:PORT (port {BENCH_PORT} by default)"),
    Flag("--connect", host_and_port, "read from a source that listens there"),
    Flag(
        "--advertise-host", host, "the address that the other side uses (default: that of their connection)"
    ),
    Flag("--device", OneOf("cpu", "cuda"), "where this side's memory is", "cpu"),
    *RDMA,
    Flag("--page-bytes", sizes, "page sizes to sweep (default: 64KiB 360KiB 2MiB)"),
    Flag("--total-bytes", sizes, "sizes of one read to sweep (default: 8MiB 64MiB)"),
    Flag("--concurrency", Several(between(1, 1024), "N"), "reads at once to sweep (default: 1 4)"),
    Flag("--rounds", count, "the most timed rounds of a case", 20),
    Flag("--model --model-path", str, "take the sizes from a handoff of this model"),
    Flag("--revision", str, "a branch, tag or commit on the hub"),
    Flag("--prompt-tokens", Several(count, "N"), "with --model: prompt lengths (default: 1024)"),
    Flag("--page-size", between(1, 4096), "with --model: tokens in a page", 16),
    Flag("--dtype", OneOf("auto", "bfloat16", "float16", "float32"), "with --model: of the KV cache", "auto"),
    Flag("--json", switch, "print the results as JSON", False),
    Flag("--plot", str, "draw them into this .png, .svg or .pdf file"),
]

COMMANDS: dict[str, tuple[str, list[Flag], list[Settings]]] = {
    "up": (
        "run a whole cluster on this machine",
        FLEET + SERVER + ENGINE + ROUTING,
        [BalancerSettings(), WorkerSettings()],
    ),
    "prefill": ("run one prefill worker", SERVER + ENGINE + ONE_WORKER, [WorkerSettings(model="")]),
    "decode": ("run one decode worker", SERVER + ENGINE + ONE_WORKER, [WorkerSettings(model="")]),
    "lb": ("run a load balancer", SERVER + STATIC_WORKERS + ROUTING, [BalancerSettings()]),
    "status": ("show a cluster as a table", STATUS, []),
    "plan": ("say how many workers of each role a workload needs", PLAN, []),
    "doctor": ("say what this machine can do, and how to mend what it cannot", ETCD, []),
    "bench transfer": ("measure the bandwidth and latency of KV transfers", BENCH_TRANSFER, []),
    "bench serve": ("measure the latency, throughput and goodput of an OpenAI server", BENCH_SERVE, []),
}


def add_flag(parser: argparse.ArgumentParser, flag: Flag, defaults: list[Settings]) -> None:
    default = flag.default
    if default is None:
        default = next((getattr(each, flag.field) for each in defaults if hasattr(each, flag.field)), None)
    options: dict[str, Any] = {"type": flag.parse}
    if flag.parse is switch:
        options = {"action": "store_true"}
    elif isinstance(flag.parse, Several):
        options = {"action": Extend, "parse": flag.parse}
    elif isinstance(flag.parse, OneOf):
        options["metavar"] = "|".join(flag.parse.choices)
    text = f"{flag.help} (default: {default})" if default else flag.help
    parser.add_argument(*flag.spellings.split(), default=argparse.SUPPRESS, help=text, **options)


def resolve(flags: list[Flag], given: argparse.Namespace) -> dict[str, Any]:
    """The command line, then the environment. A setting that neither has is left out."""
    values = {}
    for flag in flags:
        variable = next((name for name in flag.variables if os.environ.get(name)), None)
        if flag.field in given:
            values[flag.field] = getattr(given, flag.field)
        elif variable:
            try:
                values[flag.field] = flag.parse(os.environ[variable])
            except argparse.ArgumentTypeError as error:
                raise UserError(f"{variable}: {error}. Correct it, or unset it.") from None
        elif flag.default is not None:
            values[flag.field] = flag.default
    return values
