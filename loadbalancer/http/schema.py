"""The OpenAPI schema, made from the very types that read requests and write replies."""

from importlib.metadata import version
from itertools import product
from typing import Any

import msgspec
from pydantic.json_schema import models_json_schema

from loadbalancer.http.routes import ROUTES, HttpRoute, refusals_at

REFERENCE = "#/components/schemas/{}"
Json = dict[str, Any]


def openapi() -> Json:
    bodies, requests = models_json_schema(
        [(route.body, "validation") for route in ROUTES if route.body],
        ref_template=REFERENCE.format("{model}"),
    )
    shapes, components = msgspec.json.schema_components(
        [each for route in ROUTES for each in (route.reply, refusals_at(route.paths).type)],
        ref_template=REFERENCE.format("{name}"),
    )
    assert not components.keys() & requests["$defs"].keys(), "a request's type and a reply's share a name"
    paths: dict[str, Json] = {}
    for route, reply, error in zip(ROUTES, shapes[::2], shapes[1::2], strict=True):
        operation = _operation(route, bodies[route.body, "validation"] if route.body else None, reply, error)
        for method, path in product(route.methods.lower().split(), route.paths.split()):
            paths.setdefault(path.replace(":path", ""), {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "kvbaton",
            "version": version("kvbaton"),
            "description": "An unknown field is ignored, and null means the default.",
        },
        "paths": paths,
        "components": {
            "schemas": components | requests["$defs"],
            "securitySchemes": {key: {"type": "http", "scheme": "bearer"} for key in ("api", "admin")},
        },
    }


def _operation(route: HttpRoute, body: Json | None, reply: Json, error: Json) -> Json:
    content = {"text/plain" if route.reply is str else "application/json": {"schema": reply}}
    if route.body and "stream" in route.body.model_fields:
        content["text/event-stream"] = {
            "schema": {"type": "object", "properties": {"data": {"type": "string"}}}
        }
    refusal = {"description": "A refusal", "content": {"application/json": {"schema": error}}}
    operation: Json = {
        "summary": route.summary,
        "responses": {
            "200": {"description": "The answer", "content": content},
            "4XX": refusal,
            "503": refusal,
        },
    }
    if body:
        operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": body}}}
    if route.need:
        key = "api" if route.need == "api" else "admin"
        operation["security"] = [{key: []}, {}]  # a server need not have a key
    if "{name" in route.paths:
        operation["parameters"] = [
            {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        ]
    return operation
