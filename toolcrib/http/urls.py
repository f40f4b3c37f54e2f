"""Builds URLs that stay on one origin, whatever values are substituted into them."""

import re
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import SplitResult, quote, unquote, urlencode, urlsplit

from pydantic_core import to_jsonable_python

from toolcrib.config.urls import is_loopback
from toolcrib.errors import ToolError
from toolcrib.schema.exact_json import contains_exact_float, encode_json

Params = Mapping[str, Any] | Iterable[tuple[str, Any]]

_DEFAULT_PORTS = {"http": 80, "https": 443}
_ABSOLUTE_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_DOT_SEGMENT = re.compile(r"(^|[/\\])\.\.?($|[/\\;])")
_URL_SYNTAX = "%/:@!$&'()*+,;=?"


class ForeignUrlError(ValueError):
    """An absolute URL that is not on the base's origin."""


class BaseUrl:
    """The origin and path prefix of a back end. An invalid `url` raises ValueError."""

    def __init__(self, url: str) -> None:
        parts = urlsplit(url.strip())
        if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
            raise ValueError("A base URL must be an http or https URL, such as https://api.example.com/v1.")
        if "@" in parts.netloc or parts.query or parts.fragment:
            raise ValueError(
                "A base URL cannot have a password, query or fragment. Use credential= or params=."
            )
        self.origin = _format_origin(parts)
        self.is_secure = parts.scheme == "https" or is_loopback(parts.hostname)
        """Whether requests are protected from eavesdropping, by TLS or by loopback."""
        self._path = quote(parts.path.rstrip("/"), safe=_URL_SYNTAX)

    def resolve(self, target: str, values: Mapping[str, Any] | None, params: Params | None) -> str:
        """Return the encoded URL of `target`: a path below the base, or an absolute URL on its origin."""
        if _ABSOLUTE_URL.match(target):
            prefix, (path, query) = "", self._split_same_origin(target)
        else:
            path, _, query = target.partition("?")
            prefix = self._path
            if path and not path.startswith("/"):
                path = f"/{path}"
        path = _PLACEHOLDER.sub(lambda match: _encode_segment(match[1], values or {}), path)
        # Checked after decoding, because some servers and proxies decode %2F before they route.
        if _DOT_SEGMENT.search(unquote(path)):
            raise ToolError("INVALID_ARGUMENT", "An identifier may not contain the path segment '.' or '..'.")
        query = "&".join(filter(None, [quote(query, safe=_URL_SYNTAX), encode_form(params or ())]))
        url = f"{self.origin}{prefix}{quote(path, safe=_URL_SYNTAX)}"
        return f"{url}?{query}" if query else url

    def get_relative_path(self, url: str) -> str:
        """Return the encoded path of the absolute `url` below the base. Raises ForeignUrlError."""
        path, _ = self._split_same_origin(url)
        if not f"{path}/".startswith(f"{self._path}/"):
            raise ForeignUrlError
        return path.removeprefix(self._path)

    def _split_same_origin(self, url: str) -> tuple[str, str]:
        try:
            parts = urlsplit(url)
            if "@" not in parts.netloc and _format_origin(parts) == self.origin:
                return parts.path, parts.query
        except ValueError:
            pass
        raise ForeignUrlError


def encode_form(params: Params) -> str:
    """Omit None values, and repeat the name for a list. Raises INVALID_ARGUMENT for an empty list."""
    return urlencode(flatten_params(params), quote_via=quote)


def flatten_params(params: Params) -> list[tuple[str, str]]:
    pairs = []
    for name, value in params.items() if isinstance(params, Mapping) else params:
        if value is None:
            continue
        items = value if isinstance(value, list | tuple | set | frozenset) else [value]
        texts = [_format_value(item) for item in items if item is not None]
        if not texts:
            raise build_empty_value_error(name)
        pairs += [(name, text) for text in texts]
    return pairs


def build_empty_value_error(name: str) -> ToolError:
    return ToolError(
        "INVALID_ARGUMENT",
        f"{name} may not be empty or contain an empty value: the back end could treat it as absent.",
        hint=f"Give {name} a value. If it is optional and should not apply, leave it out.",
    )


def _encode_segment(name: str, values: Mapping[str, Any]) -> str:
    if name not in values:
        raise ValueError(f'The path parameter {{{name}}} has no value. Pass path={{"{name}": ...}}.')
    # An empty segment would address the whole collection.
    if values[name] is None or not (text := _format_value(values[name])).strip():
        raise ToolError("INVALID_ARGUMENT", f"{name} may not be empty.")
    return quote(text, safe="")


def _format_value(value: Any) -> str:
    if contains_exact_float(value):
        return encode_json(value).decode()
    data = to_jsonable_python(value)
    return str(data).lower() if isinstance(data, bool) else str(data)


def _format_origin(parts: SplitResult) -> str:
    name = parts.hostname or ""
    host = f"[{name}]" if ":" in name else name.encode("idna").decode()
    port = "" if parts.port in (None, _DEFAULT_PORTS.get(parts.scheme)) else f":{parts.port}"
    return f"{parts.scheme}://{host}{port}"
