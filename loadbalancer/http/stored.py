"""GET and DELETE /v1/responses/ID."""

from typing import Literal

from fastapi import Request, Response
from msgspec import Struct

from loadbalancer.errors import unsupported
from loadbalancer.http.frontend import Frontend
from loadbalancer.http.store import not_stored


class Deleted(Struct):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


async def fetch(frontend: Frontend, http: Request) -> Response:
    if http.query_params.get("stream", "false") != "false":
        raise unsupported("stream")
    if (record := await frontend.store.get(name := http.path_params["name"])) is None:
        raise not_stored(name, 404, code="response_not_found")
    return Response(bytes(record.response), media_type="application/json")


async def delete(frontend: Frontend, http: Request) -> Deleted:
    if not await frontend.store.delete(name := http.path_params["name"]):
        raise not_stored(name, 404, code="response_not_found")
    return Deleted(name)
