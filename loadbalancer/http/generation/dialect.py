"""What an API's module in `dialects/` provides. It is served if it has a DialectRoute named ROUTE."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from loadbalancer.errors import ApiError
from loadbalancer.http.generation.answers import Order, Piece, Served
from loadbalancer.http.generation.options import Body
from loadbalancer.http.generation.written import Parts, Written


class Dialect(Protocol):
    """One request, in one API's shapes."""

    model: str | None
    stream: bool
    constrained: bool
    templated: bool
    kept_bytes: int  # of its reply so far

    @property
    def request(self) -> Body: ...

    def orders(self, served: Served) -> list[Order]:
        """Unless it is light, it is called off the event loop."""

    def opening(self, order: Order, served: Served) -> Written:
        """What each answer to an order that `repeats_prompt` begins with."""

    def take(self, piece: Piece, served: Served) -> Parts:
        """Its event, if this is a stream."""

    def end(self, served: Served, error: ApiError | None) -> Parts:
        """A stream's last events, or else the whole body. Only then may it raise the error."""


class DialectRoute(NamedTuple):
    path: str
    summary: str
    dialect: Callable[[bytes, str], Dialect]  # from a request's body and its id
    body: type[Body]
    reply: object  # a type, for the OpenAPI schema
    id_prefix: str
    prompt_fields: set[str]  # which --log-prompts logs, and which are freed once they are tokens
