"""The HTTP client that tools call their back ends with."""

import asyncio
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from math import inf
from time import monotonic
from typing import Any, Protocol, TypedDict, Unpack
from urllib.parse import urljoin

from toolcrib.concurrency import Duration, Resources, to_seconds
from toolcrib.context import CallContext, current_context
from toolcrib.errors import ToolError
from toolcrib.http.breaker import Breaker, BreakerOpenError
from toolcrib.http.messages import (
    METHOD_PRESERVING_REDIRECTS,
    BackendError,
    HttpResponse,
    Request,
    build_backend_error,
    build_status_error,
)
from toolcrib.http.urls import (
    BaseUrl,
    ForeignUrlError,
    Params,
    build_empty_value_error,
    encode_form,
    flatten_params,
)
from toolcrib.schema.exact_json import serialize_json
from toolcrib.telemetry.tracing import get_trace_headers, start_client_span

log = logging.getLogger("toolcrib")


MAX_REDIRECTS = 5
_SAFE_METHODS = {"GET", "HEAD", "OPTIONS"}
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
# These determine a request's routing and framing.
_RESERVED_HEADERS = {"host", "content-length", "transfer-encoding"}


class Credential(Protocol):
    """A source of authentication headers, such as `ApiKey`, `ManagedIdentity` or `OnBehalfOf`."""

    async def headers(self) -> dict[str, str]:
        """Return the headers to add to one request."""


class RequestOptions(TypedDict, total=False):
    """The keyword arguments of a request.

    Attributes:
        path: The value of each `{name}` in the target. Each is encoded as one path segment.
        params: The query parameters. None is omitted, and a list repeats the name.
        json: The body, as JSON data or a pydantic model.
        data: The body. A mapping is sent as a form.
        headers: Added to the client's headers.
        writes: Whether the request may have side effects. By default, true except for GET, HEAD and OPTIONS.
        timeout: Replaces the client's timeout. Seconds, or a `timedelta`.
    """

    path: Mapping[str, Any]
    params: Params
    json: Any
    data: bytes | str | Mapping[str, Any]
    headers: Mapping[str, str]
    writes: bool
    timeout: Duration


class HttpClient:
    """A client of one back end. Creating one does no I/O, and one can serve every caller and event loop.

    It never retries a request. During a call it uses the server's connection pool. Outside a call, each
    request has its own connection.

    Args:
        base_url: Every request stays on this origin.
        credential: Authenticates each request.
        headers: Sent with each request.
        name: The name of the back end in errors, spans and metrics.
        max_response_bytes: The limit for a decompressed response body.
        timeout: The limit for each request, in seconds or as a `timedelta`.
        breaker: A circuit breaker, True for one with the default limits, or False for none.

    Raises:
        ValueError: `base_url` or a header is invalid, or a credential would be sent over plain HTTP.
    """

    def __init__(
        self,
        base_url: str,
        *,
        credential: Credential | None = None,
        headers: Mapping[str, str] | None = None,
        name: str | None = None,
        max_response_bytes: int = 10_000_000,
        timeout: Duration = 30,
        breaker: Breaker | bool = True,
    ) -> None:
        self._base = BaseUrl(base_url)
        if credential and not self._base.is_secure:
            raise ValueError("A credential requires an https base_url, except on loopback.")
        self.name = name or "the back end"
        self._credential = credential
        self._headers = self._validate_headers(headers or {})
        self._max_response_bytes = max_response_bytes
        self._timeout = timeout
        self._resources: Resources | None = None
        if breaker is True:
            breaker = Breaker(self.name)
        self.breaker = breaker or None

    def enable_connection_reuse(self) -> None:
        """Reuse connections outside a call too. The loop must cancel its tasks, as `asyncio.run` does."""
        self._resources = Resources()

    async def get(self, target: str = "", /, **options: Unpack[RequestOptions]) -> HttpResponse:
        """Send a GET request. See `request`."""
        return await self.request("GET", target, **options)

    async def post(self, target: str = "", /, **options: Unpack[RequestOptions]) -> HttpResponse:
        """Send a POST request. See `request`."""
        return await self.request("POST", target, **options)

    async def put(self, target: str = "", /, **options: Unpack[RequestOptions]) -> HttpResponse:
        """Send a PUT request. See `request`."""
        return await self.request("PUT", target, **options)

    async def patch(self, target: str = "", /, **options: Unpack[RequestOptions]) -> HttpResponse:
        """Send a PATCH request. See `request`."""
        return await self.request("PATCH", target, **options)

    async def delete(self, target: str = "", /, **options: Unpack[RequestOptions]) -> HttpResponse:
        """Send a DELETE request. See `request`."""
        return await self.request("DELETE", target, **options)

    async def request(
        self, method: str, target: str = "", /, **options: Unpack[RequestOptions]
    ) -> HttpResponse:
        """Send one request.

        Args:
            method: The HTTP method.
            target: A path relative to the base URL, or an absolute URL on the same origin.
            **options: See `RequestOptions`.

        Returns:
            The response, whose status is below 400.

        Raises:
            BackendError: The request failed, or the status is 400 or higher.
            ToolError: INVALID_ARGUMENT, if a path, query or header value cannot be sent safely.
        """
        return await self.exchange(method.upper(), target, options, lambda response: response)

    async def fetch[T](self, model: type[T], target: str = "", /, **options: Unpack[RequestOptions]) -> T:
        """Send a GET request and return `response.parse(model)`.

        Unlike with a separate `parse`, an invalid body counts as a failure of the circuit breaker.

        Raises:
            BackendError: The request failed, or the body does not match `model`.
        """
        return await self.exchange("GET", target, options, lambda response: response.parse(model))

    async def exchange[T](
        self,
        method: str,
        target: str,
        options: RequestOptions,
        read: Callable[[HttpResponse], T],
        *,
        should_stop_reading: Callable[[bytes], bool] | None = None,
        follow_redirects: bool = True,
        proxy_url: str | None = None,
    ) -> T:
        """Send one request of a protocol that is built on HTTP.

        Args:
            method: As for `request`, in upper case.
            target: As for `request`.
            options: As for `request`.
            read: Converts the response. A `BackendError` that it raises counts as a breaker failure.
            should_stop_reading: Takes each chunk of an event stream, and returns True to stop reading.
            follow_redirects: If False, a redirect raises `BackendError`.
            proxy_url: The URL of a forward proxy.
        """
        request = self._prepare_request(method, target, options, should_stop_reading)
        if proxy_url or not follow_redirects:
            request = replace(request, follow_redirects=follow_redirects, proxy_url=proxy_url)
        request.headers.update(await self._get_credential_headers(request))
        has_time_left = request.deadline > monotonic()

        def is_local_failure(error: BaseException) -> bool:
            is_timeout = isinstance(error, BackendError) and error.kind == "timeout" and not error.response
            if not (is_timeout or isinstance(error, asyncio.CancelledError)):
                return False
            return not has_time_left or request.pool_wait.exceeds_backend_time()

        try:
            with self.breaker.guard(is_local_failure=is_local_failure) if self.breaker else nullcontext():
                return read(await self._send_with_redirects(request))
        except BreakerOpenError as error:
            description = "keeps failing, so it is not being called for now"
            raise build_backend_error(
                self.name,
                error.code,
                "outage",
                description,
                retry_after_seconds=error.retry_after_seconds,
                no_effect=True,
            ) from None

    async def _send_with_redirects(self, request: Request) -> HttpResponse:
        from toolcrib.http.transport import send_request  # aiohttp is slow to import.

        for _ in range(MAX_REDIRECTS + 1):
            with start_client_span(self.name, request.method):
                request.headers.update(get_trace_headers())
                response = await send_request(request)
            if response.status < 300 or response.status == 304:
                return response
            if response.status == 303 and request.writes:  # It succeeded, and Location has its result.
                return response
            if not request.follow_redirects or not (url := self._get_redirect_url(request, response)):
                break
            request = replace(request, url=url)
            if response.status == 303 and request.method != "HEAD":
                headers = {name: value for name, value in request.headers.items() if name != "content-type"}
                request = replace(request, method="GET", headers=headers, body=None)
        error = build_status_error(response)
        error.no_effect = not request.writes
        raise error

    def _prepare_request(
        self,
        method: str,
        target: str,
        options: RequestOptions,
        should_stop_reading: Callable[[bytes], bool] | None,
    ) -> Request:
        if unknown_options := options.keys() - RequestOptions.__optional_keys__:
            raise TypeError(f"A request has no option {min(unknown_options)!r}.")
        if not _TOKEN.fullmatch(method):
            raise ValueError(f"{method!r} is not an HTTP method.")
        params = flatten_params(options.get("params") or ())
        for name, text in params:
            # Many back ends read `?status=` as no filter, and would delete everything.
            if method == "DELETE" and not text.strip():
                raise build_empty_value_error(name)
        try:
            url = self._base.resolve(target, options.get("path"), params)
        except ForeignUrlError:
            description = "has a different origin than that URL, so nothing was sent"
            raise build_backend_error(
                self.name, "UNAVAILABLE", "bad_argument", description, retryable=False, no_effect=True
            ) from None
        body, body_headers = _encode_body(options)
        headers = body_headers | self._headers | self._validate_headers(options.get("headers") or {})
        writes = options.get("writes", method not in _SAFE_METHODS)
        context = current_context.get()
        deadline = monotonic() + to_seconds(options.get("timeout", self._timeout))
        if context:
            deadline = min(deadline, _get_call_deadline(context, writes))
        return Request(
            method=method,
            url=url,
            headers=headers,
            body=body,
            writes=writes,
            backend=self.name,
            max_response_bytes=self._max_response_bytes,
            deadline=deadline,
            resources=context.resources if context else self._resources,
            should_stop_reading=should_stop_reading,
        )

    def _validate_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        normalized = {name.lower(): value for name, value in headers.items()}
        for name, value in normalized.items():
            if not _TOKEN.fullmatch(name) or name in _RESERVED_HEADERS:
                raise ValueError(f"A request cannot set a header named {name!r}.")
            if _CONTROL_CHARACTER.search(value):
                raise ToolError("INVALID_ARGUMENT", f"The value for {name} contains a control character.")
        if "authorization" in normalized and not self._base.is_secure:
            raise ValueError("The Authorization header requires an https base_url, except on loopback.")
        return normalized

    async def _get_credential_headers(self, request: Request) -> dict[str, str]:
        if self._credential is None:
            return {}
        try:
            async with asyncio.timeout(request.deadline - monotonic()):
                return self._validate_headers(await self._credential.headers())
        except ToolError as error:
            error.no_effect = True
            raise
        except TimeoutError:
            description = "was not called: its credential did not arrive in time"
            raise build_backend_error(self.name, "TIMEOUT", "timeout", description, no_effect=True) from None
        except Exception:
            log.exception("The credential for %s failed.", self.name)
            description = "was not called: its credential failed"
            raise build_backend_error(
                self.name, "UNAVAILABLE", "outage", description, no_effect=True
            ) from None

    def _get_redirect_url(self, request: Request, response: HttpResponse) -> str | None:
        """Return the URL to follow, or None for a write, which would be sent twice, or another origin."""
        can_follow = response.status in METHOD_PRESERVING_REDIRECTS or request.method in ("GET", "HEAD")
        if (
            response.status == 303 and not request.should_stop_reading
        ):  # A GET cannot continue a JSON-RPC exchange.
            can_follow = True
        if request.writes or not can_follow or "Location" not in response.headers:
            return None
        try:
            url = urljoin(request.url, response.headers["Location"])
            return self._base.resolve(url, None, None) if url.startswith(("http://", "https://")) else None
        except ValueError, ToolError:
            return None


def _get_call_deadline(context: CallContext, writes: bool) -> float:
    """The call's deadline never cancels a write. Its limit is the lease, which only write tools have."""
    if writes or context.effects.lease_end < inf:
        return context.effects.lease_end
    return context.deadline


def _encode_body(options: RequestOptions) -> tuple[bytes | None, dict[str, str]]:
    json, data = options.get("json"), options.get("data")
    if json is not None and data is not None:
        raise ValueError("A request takes json= or data=, not both.")
    if json is not None:
        return serialize_json(json), {"content-type": "application/json"}
    if data is None:
        return None, {}
    if isinstance(data, bytes):
        return data, {"content-type": "application/octet-stream"}
    if isinstance(data, str):
        return data.encode(), {"content-type": "text/plain; charset=utf-8"}
    return encode_form(data).encode(), {"content-type": "application/x-www-form-urlencoded"}
