"""From settings to a runner that is ready to serve."""

import gc
import logging
import re
from typing import Any, NamedTuple

import msgspec
import torch

from common.errors import UserError
from common.fingerprint import Fingerprint, KVFingerprint
from common.host.cores import usable_cores
from common.settings import WorkerSettings
from common.tokenizer import TextFiles, read_text_files
from engine.cache.layout import KVLayout
from engine.cache.sizing import Memory, pool_pages, size
from engine.kernels.choose import choose_kernels
from engine.kernels.interface import Kernels
from engine.kernels.matrix import FP8
from engine.kernels.memory import total_memory
from engine.models.checkpoint.download import download_model
from engine.models.checkpoint.loader import WeightLoader
from engine.models.checkpoint.weights import Checkpoint, SeededWeights
from engine.models.config import ModelConfig
from engine.models.decoder import Decoder
from engine.models.layers import kv_scales
from engine.parallel.group import ALONE, Meeting
from engine.runner.graphs import CudaRecorder, DecodeGraphs
from engine.runner.runner import Runner, pool_buffer, view_pool
from kvtransfer import Buffer

log = logging.getLogger(__name__)

DEFAULT_CHUNK = {"cuda": 8192, "cpu": 512}
CPU_WARM_UP_TOKENS = 16
OUT_OF_MEMORY = re.compile("out of memory|allocate memory|ALLOC_FAILED")
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


class Loaded(NamedTuple):
    runner: Runner
    buffer: Buffer  # the pool, as transports see it
    chunk_size: int
    layout: KVLayout  # of all ranks together
    max_model_len: int
    fingerprint: Fingerprint
    text: TextFiles
    arithmetic: str  # what its rounding depends on


def load(settings: WorkerSettings, meeting: Meeting | None = None) -> Loaded:
    """Call it on the thread that will run the steps: torch keeps its thread pools for each caller."""
    try:
        loaded = _load(settings, meeting)
        gc.freeze()  # or each full collection would walk all of torch, in the middle of some step
        return loaded
    except (MemoryError, OSError, RuntimeError) as error:
        # Each allocator has an exception of its own, and most share their type with other errors.
        if not (isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error))):
            raise
        raise UserError(
            "too little free memory. Stop what else uses it, or lower --mem-fraction-static, "
            "--kv-cache-tokens or --chunked-prefill-size."
        ) from None


def _load(settings: WorkerSettings, meeting: Meeting | None) -> Loaded:
    # torch's default follows OMP_NUM_THREADS, but knows nothing of a container's quota.
    torch.set_num_threads(settings.threads or min(torch.get_num_threads(), usable_cores()))
    device = _device(settings, meeting.shard.rank if meeting else 0)
    folder, config = download_model(settings)
    config = config.with_activations(settings.activation_dtype, on_gpu=device.type == "cuda")
    group = meeting.attend(device, in_order=settings.deterministic) if meeting else ALONE
    dtype = _dtype(settings, config, device)
    context = _context(settings, config)
    kernels = choose_kernels(settings.kernels, device, dtype, torch.get_num_threads(), settings.deterministic)
    kv_dtype = FP8 if settings.kv_cache_dtype == "fp8" else dtype
    weight_format = config.weight_format
    _check_fp8(kernels, device, weights=weight_format == "fp8", cache=kv_dtype == FP8)
    layout = KVLayout.of(config, settings.page_size, kv_dtype.itemsize)
    ours = layout.per_rank(settings.tp)
    dummy = settings.load_format == "dummy"
    weights = SeededWeights(config, device) if dummy else Checkpoint(folder, config)
    loader = WeightLoader(config, weights, kernels, dtype, device, group)
    memory = Memory(device.type, total_memory(device), loader.weight_bytes())
    pages = group.least(pool_pages(settings, ours, memory, context))
    chunk = settings.chunked_prefill_size or DEFAULT_CHUNK[device.type]
    longest = min(context, pages * layout.page_size)
    if longest < context:
        log.warning(
            "the KV pool holds %d tokens, so requests cannot use the whole context of %d", longest, context
        )

    text = read_text_files(folder)
    if text.tokenizer is None:
        log.warning("%s has no tokenizer.json, so prompts must be token ids", folder)
    pool_bytes = pages * ours.page_bytes
    log.info("loading %s of weights, and a KV pool of %s", size(memory.weights), size(pool_bytes))
    scales = kv_scales.choose_scales(loader) if kv_dtype == FP8 else None
    model = Decoder(loader, scales)
    shared = settings.transfer_backend in ("auto", "shm") and not settings.require_rdma
    buffer = pool_buffer(pool_bytes, device, shared=shared)
    runner = _runner(model, view_pool(buffer, ours, kv_dtype), settings.max_running_requests, longest, chunk)

    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
    kv = KVFingerprint(
        weights=weights.digest(group),
        config=config.digest(),
        dtype=str(dtype).removeprefix("torch.")
        + (f", {weight_format} weights" if weight_format else "")
        + (", fp8 activations" if config.fp8_activations else "")
        + (", fp8 KV" if kv_dtype == FP8 else ""),
        page_size=layout.page_size,
        kv_layout=msgspec.json.encode(layout).decode()
        + (f", scales {kv_scales.digest(scales)}" if scales else ""),
        deterministic=f"{kernels.name} on {settings.tp} of {hardware}" if settings.deterministic else "",
    )
    fingerprint, arithmetic = Fingerprint(kv, text.fingerprint()), f"{kernels.name} on {hardware}"
    return Loaded(runner, buffer, chunk, layout, context, fingerprint, text, arithmetic)


def _runner(model: Decoder, pool: torch.Tensor, max_running: int, max_tokens: int, chunk_size: int) -> Runner:
    graphs = None
    if model.kernels.name == "triton":
        log.info("compiling kernels and capturing graphs")
        graphs = DecodeGraphs(model, pool, max_running, max_tokens, CudaRecorder())
    runner = Runner(model, pool, graphs)
    # On a GPU the largest step also shows now, and not under load, that its working memory fits.
    runner.warm_up(*(chunk_size, max_running) if pool.is_cuda else (CPU_WARM_UP_TOKENS, 1))
    return runner


def _device(settings: WorkerSettings, rank: int) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        if (found := torch.cuda.device_count()) < len(settings.local_ranks):
            raise UserError(
                f"this node's {len(settings.local_ranks)} ranks need a GPU each, but it has {found}. "
                "Lower --tp, or raise --nnodes."
            )
        device = torch.device("cuda", settings.local_ranks.index(rank))
        torch.cuda.set_device(device)
        # On the default stream, a library's plain copies would queue behind steps.
        torch.cuda.set_stream(torch.cuda.Stream(device))
        return device
    if settings.device == "cuda":
        raise UserError(
            f"--device cuda, but torch {torch.__version__} sees no GPU. "
            "Check the driver and that torch is a CUDA build, or use --device cpu."
        )
    return torch.device("cpu")


def _dtype(settings: WorkerSettings, config: ModelConfig, device: torch.device) -> torch.dtype:
    if settings.dtype != "auto":
        return DTYPES[settings.dtype]
    if config.dtype not in DTYPES:
        raise UserError(
            f"the model's dtype, {config.dtype}, is not supported. Set --dtype to {' or '.join(DTYPES)}."
        )
    # The CPU kernels have no float16, and float32 loses none of it.
    return torch.float32 if (config.dtype, device.type) == ("float16", "cpu") else DTYPES[config.dtype]


def _check_fp8(kernels: Kernels[Any], device: torch.device, *, weights: bool, cache: bool) -> None:
    if weights and not kernels.keeps_fp8:
        log.warning("FP8 weights are widened on a CPU, so they save nothing. --quantization int8 does.")
    if (weights or cache) and kernels.name == "triton" and torch.cuda.get_device_capability(device) < (8, 9):
        raise UserError(
            "FP8 needs a GPU of compute capability 8.9 or more, such as an L40 or H100. "
            "Use --quantization int8, and leave out --kv-cache-dtype."
        )


def _context(settings: WorkerSettings, config: ModelConfig) -> int:
    trained = config.max_position_embeddings
    if (settings.max_model_len or 0) > trained:
        raise UserError(
            f"--max-model-len {settings.max_model_len} is past the model's context. Use at most {trained}."
        )
    return settings.max_model_len or trained
