"""Keys in the Authorization header."""

import hmac

from starlette.requests import Request

from common import secret


def bearer(key: str | None) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"} if key else {}


def bears(http: Request, key: str) -> bool:
    scheme, _, given = http.headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), key.encode())


def worker_key(cluster_secret: str | None) -> str:
    """What a load balancer shows to a worker's HTTP port. It opens nothing else. Empty without a secret."""
    return secret.key(cluster_secret, "worker http").hex()
