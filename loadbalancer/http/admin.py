"""The routes that change the cluster."""

from typing import Literal

from fastapi import Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import HttpUrl

from loadbalancer.errors import ApiError
from loadbalancer.http.frontend import Frontend
from loadbalancer.http.generation.options import Body


class AbortRequest(Body):
    rid: str = ""
    abort_all: bool = False


class RegisterRequest(Body):
    mode: Literal["prefill", "decode"]  # the worker's own word counts
    registry_url: HttpUrl
    bootstrap_port: int | None = None  # of no use here


class RoleRequest(Body):
    worker: str  # its id in /cluster
    role: Literal["prefill", "decode"]


async def flush_cache(frontend: Frontend, _: Request) -> Response:
    """Each link keeps its order, so no later request can find what was cached."""
    frontend.cluster.flush_caches()
    return PlainTextResponse("Cache flushed.\n")


async def abort_request(frontend: Frontend, http: Request) -> dict[str, int]:
    request = await frontend.read(http, AbortRequest)
    if not (request.rid or request.abort_all):
        raise ApiError(400, "give a rid, or set abort_all", "rid")
    return {"aborted": frontend.cluster.abort(None if request.abort_all else request.rid)}


async def register(frontend: Frontend, http: Request) -> dict[str, str]:
    url = str((await frontend.read(http, RegisterRequest)).registry_url).rstrip("/")
    frontend.cluster.register(url)
    return {"registered": url}


async def change_role(frontend: Frontend, http: Request) -> dict[str, str | None]:
    """It answers at once. /cluster shows when the worker has drained, and changed."""
    request = await frontend.read(http, RoleRequest)
    if (worker := frontend.router.workers.get(request.worker)) is None:
        raise ApiError(
            404, f"no worker is called {request.worker[:200]!r}. /cluster lists their ids.", "worker"
        )
    frontend.cluster.change_role(worker, request.role)
    return {"worker": worker.id, "role": worker.info.role, "becoming": worker.becoming}
