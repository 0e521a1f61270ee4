"""The few calls of etcd's v3 API that discovery needs, over its own JSON gateway."""

import base64
import contextlib
import ssl
from collections.abc import Iterator
from typing import Any

import httpx
import msgspec

from common.errors import UserError
from common.settings import Settings

TIMEOUT_S = 3.0
HANG_UPS = httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError


class EtcdError(Exception):
    pass


class EtcdRefusal(EtcdError):
    """Something answered, and waiting will not change its answer. The message has the cure."""


def _bad_reply(response: httpx.Response) -> EtcdError:
    status, text = response.status_code, response.text
    if credential := response.request.headers.get("authorization"):
        text = text.replace(credential, "***")
    said = f"it answered {status} {text.strip()[:120]!r}"
    if status >= 500 or status in (408, 429, 499):
        return EtcdError(said)
    if status == 404:
        return EtcdRefusal(
            f"{said}. Its JSON gateway may be off, as it is in an etcd started from a config file. "
            "Put `enable-grpc-gateway: true` in that file, or correct --etcd"
        )
    if status in (400, 401, 403):
        return EtcdRefusal(f"{said}. Check --etcd-user and --etcd-password, and whether --etcd needs https")
    return EtcdRefusal(f"{said}, which etcd would not. Correct --etcd")


def _explained(error: BaseException, endpoint: str, *, ever_answered: bool) -> EtcdError:
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    said = str(error) or type(error).__name__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return EtcdRefusal(f"{said}. Check --etcd-ca-file, and that etcd's certificate has this name")
    reason = getattr(cause, "reason", None) or ""
    hung_up = not ever_answered and isinstance(error, HANG_UPS)
    # TLS 1.3 judges a client after the handshake, and the reset often overtakes the alert that says why.
    if "CERTIFICATE" in reason or "UNKNOWN_CA" in reason or (hung_up and endpoint.startswith("https")):
        return EtcdRefusal(
            "it hung up after the TLS handshake. "
            "Give --etcd-cert-file and --etcd-key-file a certificate that etcd trusts"
        )
    if hung_up:  # as does a proxy with no etcd behind it yet
        return EtcdError("it hung up; if it speaks TLS, write https:// in --etcd")
    if reason == "WRONG_VERSION_NUMBER":
        return EtcdRefusal(f"{said}. It speaks no TLS: write http:// in --etcd")
    return EtcdError(said)


def _text(value: str | bytes) -> str:
    return base64.b64encode(value.encode() if isinstance(value, str) else value).decode()


def _under(prefix: str) -> dict[str, str]:
    start = prefix.encode()
    return {"key": _text(start), "range_end": _text(start[:-1] + bytes([start[-1] + 1]))}


def _tls(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.etcd_ca_file)
        if settings.etcd_cert_file:
            context.load_cert_chain(settings.etcd_cert_file, settings.etcd_key_file, password="")
    except OSError as error:
        raise UserError(
            f"cannot load etcd's TLS files: {error.strerror or error}. "
            "Give --etcd-ca-file, --etcd-cert-file and --etcd-key-file unencrypted PEM files."
        ) from None
    return context


class Etcd:
    """A call that fails at one endpoint is tried at each of the others."""

    def __init__(self, settings: Settings) -> None:
        self._endpoints = list(settings.etcd)
        self._ever_answered = False
        self._login = settings.etcd_user and {"name": settings.etcd_user, "password": settings.etcd_password}
        self._http = httpx.AsyncClient(timeout=TIMEOUT_S, trust_env=False, verify=_tls(settings))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def grant(self, ttl: int) -> str:
        return str((await self._call("lease/grant", {"TTL": ttl}))["ID"])

    async def keep_alive(self, lease: str) -> bool:
        """False if the lease has expired, which etcd shows only by leaving the TTL out."""
        reply = await self._call("lease/keepalive", {"ID": lease})
        return int(reply.get("result", {}).get("TTL", 0)) > 0

    async def revoke(self, lease: str) -> None:
        await self._call("lease/revoke", {"ID": lease})

    async def put(self, key: str, value: bytes, lease: str) -> None:
        await self._call("kv/put", {"key": _text(key), "value": _text(value), "lease": lease})

    async def values(self, prefix: str) -> tuple[list[bytes], int]:
        """The values under a prefix, and the revision that they were read at."""
        reply = await self._call("kv/range", _under(prefix))
        values = [base64.b64decode(entry.get("value", "")) for entry in reply.get("kvs", [])]
        return values, int(reply["header"]["revision"])

    async def wait_for_change(self, prefix: str, revision: int, timeout: float) -> None:
        """Returns when anything under the prefix has changed since `revision`, or might have."""
        body = {"create_request": _under(prefix) | {"start_revision": revision + 1}}
        waiting = httpx.Timeout(TIMEOUT_S, read=timeout)
        endpoint = self._endpoints[0]
        with self._trying(endpoint), contextlib.suppress(httpx.ReadTimeout):
            async with self._http.stream("POST", f"{endpoint}/v3/watch", json=body, timeout=waiting) as reply:
                reply.raise_for_status()
                async for line in reply.aiter_lines():
                    result = msgspec.json.decode(line, type=dict[str, Any]).get("result", {})
                    if not result.get("created") or result.get("canceled"):
                        return

    async def _call(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        failures = []
        for endpoint in list(self._endpoints):
            try:
                with self._trying(endpoint):
                    return await self._logged_in(endpoint, path, body)
            except EtcdError as error:
                failures.append(error)
        raise failures[0] if len(failures) == 1 else EtcdError("; ".join(sorted(map(str, failures))))

    async def _logged_in(self, endpoint: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
        if self._login:
            # A token expires, and does not outlive the member that gave it.
            with contextlib.suppress(EtcdError):
                if self._http.headers.get("authorization"):
                    return await self._post(endpoint, path, body)
            self._http.headers.pop("authorization", None)
            try:
                token = (await self._post(endpoint, "auth/authenticate", self._login)).get("token")
                self._http.headers["authorization"] = str(token)
            except EtcdError as error:
                if "not enabled" not in str(error):  # a wiped etcd has no users
                    raise
        return await self._post(endpoint, path, body)

    async def _post(self, endpoint: str, path: str, body: dict[str, Any]) -> dict[str, Any]:
        response = await self._http.post(f"{endpoint}/v3/{path}", json=body)
        if response.is_success:
            with contextlib.suppress(msgspec.DecodeError):
                reply = msgspec.json.decode(response.content, type=dict[str, Any])
                if reply.keys() & {"header", "result"}:
                    return reply
        raise _bad_reply(response)

    @contextlib.contextmanager
    def _trying(self, endpoint: str) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, ssl.SSLError, msgspec.DecodeError, EtcdError) as error:
            self._endpoints.sort(key=lambda each: each == endpoint)  # it goes last
            known = error if isinstance(error, EtcdError) else None
            failure = known or _explained(error, endpoint, ever_answered=self._ever_answered)
            raise type(failure)(f"{endpoint}: {failure}") from None
        self._ever_answered = True
