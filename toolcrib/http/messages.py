"""A prepared request, its response, and the error that a failed one raises."""

import math
import re
from codecs import BOM_UTF8
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal

from toolcrib.concurrency import Resources
from toolcrib.errors import ToolError
from toolcrib.schema.exact_json import contains_exact_float, decode_json, has_long_number

if TYPE_CHECKING:
    from pydantic import TypeAdapter

type Kind = Literal["transient", "outage", "bad_argument", "refusal", "timeout"]

METHOD_PRESERVING_REDIRECTS = (307, 308)
"""These redirects ask for the same request at another URL, so the first one was not performed."""

_ERRORS_BY_STATUS_GROUP: dict[tuple[int, ...], tuple[str, Kind, str]] = {
    (400, 422): ("INVALID_ARGUMENT", "bad_argument", "rejected the request as invalid"),
    (404,): ("NOT_FOUND", "bad_argument", "has no such item"),
    (401, 403): ("FORBIDDEN", "refusal", "refused access"),
    (409, 412): ("PRECONDITION_FAILED", "refusal", "cannot do this in the item's current state"),
    (429,): ("RATE_LIMITED", "transient", "is getting too many requests"),
    (408, 504): ("TIMEOUT", "timeout", "timed out"),
    (500, 502, 503): ("UNAVAILABLE", "transient", "failed"),
}
_ERRORS_BY_STATUS = {
    status: error for statuses, error in _ERRORS_BY_STATUS_GROUP.items() for status in statuses
}
_REPORT_HINT = "Do not retry. Report the correlation_id to the server's owner."
_LINK = re.compile(r'<([^<>]*+)>((?:"[^"]*+"|[^,<"])*+)')
_LINK_PARAMETER = re.compile(r';\s*+([\w*-]++)\s*+=\s*+(?:"([^"]*+)"|([^;\s]*+))')


@dataclass
class PoolWait:
    """When a request began and stopped waiting for a free connection, on the monotonic clock."""

    started_at: float | None = None
    ended_at: float | None = None

    def exceeds_backend_time(self) -> bool:
        """Return whether the request has spent longer in the pool's queue than with the back end."""
        if self.started_at is None:
            return False
        return self.ended_at is None or self.ended_at - self.started_at > monotonic() - self.ended_at


@dataclass(frozen=True)
class Request:
    """A validated request, ready to send."""

    method: str
    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    """Names are in lower case."""
    body: bytes | None = field(repr=False)
    writes: bool
    backend: str
    max_response_bytes: int
    deadline: float
    """On the monotonic clock."""
    resources: Resources | None
    """The owner of the connection pool. With None, the connection is closed after the request."""
    should_stop_reading: Callable[[bytes], bool] | None = None
    """Takes each chunk of an event stream, and returns True once the response is complete."""
    follow_redirects: bool = True
    proxy_url: str | None = field(default=None, repr=False)
    pool_wait: PoolWait = field(default_factory=PoolWait)


@dataclass(frozen=True)
class HttpResponse:
    """A back end's complete response.

    Attributes:
        status: The HTTP status code.
        headers: The response headers. Names are case-insensitive.
        body: The decompressed body.
        encoding: The declared charset, or "utf-8" if none that Python supports is declared.
        backend: The `name` of the client.
        writes: Whether the request may have had side effects.
        url: The URL of the request, after any redirects.
    """

    status: int
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(repr=False)
    encoding: str
    backend: str
    writes: bool
    url: str = field(default="", repr=False)

    @property
    def text(self) -> str:
        """The body, decoded with `encoding`. Raises BackendError if that fails."""
        try:
            return self._strip_bom().decode(self.encoding)
        except UnicodeError, LookupError:  # LookupError: the codec is not a text encoding, such as hex.
            raise self._build_invalid_body_error(self.describe_decoding_failure()) from None

    @property
    def links(self) -> dict[str, str]:
        """The URLs of the `Link` headers, as sent, by relation: `links.get("next")`."""
        links: dict[str, str] = {}
        header = ",".join(value for name, value in self.headers.items() if name.lower() == "link")
        for url, parameters in _LINK.findall(header):
            for name, quoted, unquoted in _LINK_PARAMETER.findall(parameters):
                if name.lower() == "rel":
                    for relation in (quoted or unquoted).lower().split():
                        links.setdefault(relation, url.strip())
        return links

    def json(self) -> Any:
        """Decode the body as JSON.

        Returns:
            JSON data. A number that a float would round is a float whose `str()` has every digit.

        Raises:
            BackendError: The body is not JSON.
        """
        try:
            return decode_json(self._strip_bom())
        except ValueError as error:
            raise self._build_json_error("is not JSON") from error

    def parse[T](self, model: type[T]) -> T:
        """Validate the JSON body as `model`.

        Args:
            model: A pydantic model, or any other type that pydantic supports.

        Raises:
            BackendError: The body does not match `model`.
        """
        from pydantic import ValidationError

        adapter: TypeAdapter[T] = _get_type_adapter(model)  # type: ignore[arg-type]
        body = self._strip_bom()
        try:
            # Pydantic's JSON parser rounds a number to a float, even for a Decimal field.
            if has_long_number(body) and contains_exact_float(data := self.json()):
                # Strict mode would require Python objects, such as a date, where JSON has text.
                return adapter.validate_python(data, strict=False)
            return adapter.validate_json(body)
        except ValidationError as error:
            raise self._build_json_error("does not have the expected form") from error

    def describe_decoding_failure(self) -> str:
        """Return why `text` failed, as the predicate of a sentence about the response."""
        return f"is not valid {self.encoding.upper():.40}: its Content-Type must declare the correct charset"

    def _strip_bom(self) -> bytes:
        return self.body.removeprefix(BOM_UTF8)

    def _build_json_error(self, cause: str) -> BackendError:
        try:
            self.body.decode()
        except UnicodeDecodeError:
            cause = "is not valid UTF-8, the only charset that JSON allows"
        return self._build_invalid_body_error(cause)

    def _build_invalid_body_error(self, cause: str) -> BackendError:
        description = f"sent a response that {cause}"
        return build_backend_error(
            self.backend, "UNAVAILABLE", "outage", description, response=self, no_effect=not self.writes
        )


@lru_cache(maxsize=512)
def _get_type_adapter(model: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(model)


class BackendError(ToolError):
    """A failed request. If a tool does not catch it, the agent receives a structured error.

    The message contains neither the URL nor the body.

    Attributes:
        kind: "transient", "outage", "bad_argument", "refusal" or "timeout".
        backend: The `name` of the client.
        response: The response, if there was one. It is never sent to the agent.
        status: The HTTP status code, if there was a response.
    """

    def __init__(
        self,
        code: str,
        message: str,
        *,
        kind: Kind,
        backend: str,
        response: HttpResponse | None = None,
        **options: Any,
    ) -> None:
        super().__init__(code, message, **options)
        self.kind = kind
        self.retry_in_call = kind != "outage"
        self.backend = backend
        self.response = response
        self.status = response.status if response else None


def build_backend_error(
    backend: str, code: str, kind: Kind, description: str, **options: Any
) -> BackendError:
    """Build the error whose message is `backend` followed by `description`."""
    return BackendError(
        code, f"{backend[:1].upper()}{backend[1:]} {description}.", kind=kind, backend=backend, **options
    )


def build_status_error(response: HttpResponse) -> BackendError:
    status = response.status
    options: dict[str, Any] = {"retry_after_seconds": _parse_retry_after(response.headers.get("Retry-After"))}
    if status in _ERRORS_BY_STATUS:
        code, kind, description = _ERRORS_BY_STATUS[status]
    elif status >= 500:
        code, kind, description = "UNAVAILABLE", "outage", "failed"
    else:
        code, kind, description = "UNAVAILABLE", "bad_argument", "did not accept the request"
        if status in METHOD_PRESERVING_REDIRECTS and response.writes:
            kind, description = "outage", "redirected the request to another URL, so nothing ran"
        elif status < 400:
            kind, description = "outage", "sent a redirect that is not safe to follow"
        options |= {"retryable": False, "hint": _REPORT_HINT}
    return build_backend_error(
        response.backend, code, kind, f"{description} (HTTP {status})", response=response, **options
    )


def _parse_retry_after(header: str | None) -> float | None:
    if not header:
        return None
    try:
        seconds = float(header)
    except ValueError:
        from email.utils import parsedate_to_datetime

        try:
            retry_at = parsedate_to_datetime(header)
        except ValueError, OverflowError:
            return None
        delay = retry_at.replace(tzinfo=retry_at.tzinfo or UTC) - datetime.now(UTC)
        seconds = math.ceil(delay.total_seconds())
    return max(seconds, 0) if math.isfinite(seconds) else None
