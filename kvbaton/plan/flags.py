"""The flags of `kvbaton plan`."""

from typing import NamedTuple

from common.flags import Flag, OneOf, between, duration, positive, ranks, switch
from common.settings import BalancerSettings

MAX_WORKERS = 1024  # in one fleet
MAX_REQUESTS = 1_000_000
MAX_LENGTH = 10**7


class Gpu(NamedTuple):
    tflops: float  # dense bfloat16
    bandwidth: float  # GB/s
    memory: float  # GB


GPUS = {
    "a100": Gpu(312, 2039, 80),
    "h100": Gpu(989, 3350, 80),
    "h200": Gpu(989, 4800, 141),
    "l40s": Gpu(362, 864, 48),
}


_SERVED = BalancerSettings()
PLAN = [
    Flag("--trace", str, "the workload: a Mooncake, Azure or BurstGPT trace"),
    Flag("--rate", positive, "mean requests a second; a trace is sped up or slowed down to it"),
    Flag("--input-tokens", between(1, MAX_LENGTH), "with no trace: each prompt's length"),
    Flag("--output-tokens", between(1, MAX_LENGTH), "with no trace: each answer's length"),
    Flag("--requests", between(1, MAX_REQUESTS), "how many to replay (default: a whole trace, or 5 minutes)"),
    Flag("--ttft-slo", duration, "the target for a first token, in seconds", _SERVED.ttft_slo),
    Flag("--itl-slo", duration, "the target for the longest pause in a stream, in seconds", _SERVED.itl_slo),
    Flag("--profile", str, "a file saved from a load balancer's /profile"),
    Flag("--model --model-path", str, "with no profile: a name on the Hugging Face hub, or a folder"),
    Flag("--revision", str, "a branch, tag or commit on the hub"),
    Flag("--gpu", OneOf(*GPUS), "with --model: the card, whose published figures give an estimate"),
    Flag("--gpu-tflops", positive, "for another card: its dense bfloat16 TFLOPS"),
    Flag("--gpu-bandwidth", positive, "its memory's GB/s"),
    Flag("--gpu-memory", positive, "its memory's GB"),
    Flag("--link-bandwidth", positive, "with --model: the GB/s at which one GPU pulls KV (default: 40)"),
    Flag("--tp --tp-size", ranks, "with --model: GPUs in a worker (default: 1)"),
    Flag("--prefill", between(0, MAX_WORKERS), "judge a fleet with this many prefill workers (default: 0)"),
    Flag("--decode", between(1, MAX_WORKERS), "and this many decode workers, and find its highest rate"),
    Flag("--json", switch, "print the plan as JSON", False),
    Flag("--plot", str, "draw the fleets' latencies into this .png, .svg or .pdf file"),
]
