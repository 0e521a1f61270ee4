"""What a worker and a load balancer can be told. kvbaton/cli/commands.py describes each field."""

from typing import Literal

from msgspec import Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Disaggregate = Literal["auto", "always", "never"]
Policy = Literal["cache-aware", "least-load", "round-robin", "random"]


class Settings(Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: int = 0
    etcd: tuple[str, ...] = ()
    etcd_prefix: str = "/kvbaton"
    etcd_ca_file: str | None = None
    etcd_cert_file: str | None = None
    etcd_key_file: str | None = None
    etcd_user: str | None = None
    etcd_password: str | None = None
    cluster_secret: str | None = None
    no_cluster_secret: bool = False
    max_queued_requests: int = 1024
    drain_timeout: float = 60.0
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["text", "json"] = "text"
    otlp_endpoint: str | None = None


class WorkerSettings(Settings, frozen=True, kw_only=True):
    model: str = DEFAULT_MODEL
    served_model_name: str | None = None
    revision: str | None = None
    load_format: Literal["auto", "safetensors", "dummy"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: Literal["auto", "int8", "fp8"] = "auto"
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    kernels: str = "auto"
    deterministic: bool = False
    threads: int | None = None
    max_model_len: int | None = None
    kv_cache_tokens: int | None = None
    mem_fraction_static: float | None = None
    workers_per_device: int = 1
    page_size: int = 16
    chunked_prefill_size: int | None = None
    max_running_requests: int = 256
    transfer_backend: str = "auto"
    ib_device: str | None = None
    require_rdma: bool = False
    advertise_host: str | None = None
    control_port: int = 0
    transfer_port: int = 0
    watchdog_timeout: int = 300
    tp: int = 1
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: tuple[str, int] | None = None

    @property
    def local_ranks(self) -> range:
        """The tensor-parallel ranks that run on this node."""
        count = self.tp // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)


class BalancerSettings(Settings, frozen=True, kw_only=True):
    port: int = 8000
    prefill: tuple[str, ...] = ()
    decode: tuple[str, ...] = ()
    disaggregate: Disaggregate = "auto"
    policy: Policy = "cache-aware"
    ttft_slo: float = 2.0
    itl_slo: float = 0.2
    auto_balance: bool = False
    wait_for_workers: int = 0
    failover_timeout: float = 20.0
    request_memory: int = 512  # MiB
    api_key: str | None = None
    admin_key: str | None = None
    allowed_origins: tuple[str, ...] = ()  # "*", or origins spelled as a browser sends them
    log_prompts: bool = False
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
