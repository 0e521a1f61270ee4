"""The keys that a cluster's secret stands for."""

import functools
import hashlib
import hmac
import secrets

from common.errors import UserError
from common.host import network
from common.settings import WorkerSettings

MADE = "made-by-kvbaton-up:"


def make() -> str:
    return MADE + secrets.token_hex(32)


@functools.cache
def key(secret: str | None, purpose: str) -> bytes:
    """32 bytes, or none without a secret."""
    return hmac.digest(_stretched(secret), purpose.encode(), "sha256") if secret else b""


@functools.cache
def _stretched(secret: str) -> bytes:
    if secret.startswith(MADE):  # nobody can guess 256 random bits
        return secret.encode(errors="surrogateescape")
    # Slow, since whoever records a handshake can test guesses against it.
    return hashlib.scrypt(secret.encode(errors="surrogateescape"), salt=b"kvbaton", n=2**14, r=8, p=1)


def check_exposure(settings: WorkerSettings) -> None:
    if not (settings.cluster_secret or settings.no_cluster_secret or network.is_loopback(settings.host)):
        raise UserError(
            f"on --host {settings.host}, strangers could use this worker and read its KV. Set the same "
            "--cluster-secret on every process, or --no-cluster-secret if you trust the network."
        )
