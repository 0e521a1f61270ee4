"""What `GET /profile` saves of a cluster, and `kvbaton plan` reads."""

from typing import Annotated

from msgspec import Meta, Struct

from common.cache_groups import CacheGroups
from common.costs import Costs

PROFILE_VERSION = 1

Count = Annotated[int, Meta(gt=0, lt=2**31)]


class WorkerProfile(Struct, frozen=True, forbid_unknown_fields=True):
    devices: Count
    pool_tokens: Count
    max_model_len: Count
    chunk_size: Count
    max_running: Count
    costs: Costs


class Profile(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    version: int
    model: str
    hardware: str
    estimate: bool  # made from published figures, and not measured
    page_size: Count
    kv_bytes_per_token: Count
    prefill: WorkerProfile
    decode: WorkerProfile
    groups: CacheGroups = CacheGroups()
