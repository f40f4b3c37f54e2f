"""Serializing arguments as an HTTP request. Every value is encoded, so none can alter another part."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from toolcrib.errors import ToolError
from toolcrib.http.urls import build_empty_value_error
from toolcrib.schema.exact_json import encode_json

FORM = "application/x-www-form-urlencoded"
MULTIPART = "multipart/form-data"
CURSOR_ARGUMENT = "link_cursor"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|"}
_NAME_ESCAPES = str.maketrans({'"': "%22", "\r": "%0D", "\n": "%0A", "\\": "%5C"})


class Binding(NamedTuple):
    """Where and how one argument is serialized in the request."""

    location: str
    """"path", "query", "key" (a credential in the query), "header", "body", or a "field" of the body."""
    name: str
    style: str = "form"
    explode: bool = True
    as_json: bool = False
    encodings: Mapping[str, Sequence[Any]] | None = None
    """For a form: the style and explode of each field that declares them."""
    copied_from: str = ""
    """The fixed argument of the same name, if this one takes its value."""
    allows_blank: bool = False
    """Whether the document gives the empty string a meaning."""


class Route(NamedTuple):
    """The data from which an operation's requests are built."""

    method: str
    path: str
    bindings: dict[str, Binding]
    """By argument name."""
    media_type: str | None
    requires_body: bool
    accept: str
    required_parameters: Sequence[str] = ()
    fixed_names: Sequence[str] = ()
    """The names that no argument may contain as a key."""
    accepts_cursor: bool = False


class PreparedRequest(NamedTuple):
    target: str
    headers: dict[str, str]
    body: bytes | None


def is_json(media_type: str) -> bool:
    return media_type.partition(";")[0].strip().lower().endswith(("/json", "+json"))


def get_query_delimiter(style: str) -> str:
    return _DELIMITERS.get(style, ",")


def get_strict_null_names(route: Route) -> list[str]:
    """Return the arguments in which dropping a null would widen a DELETE, or lose a change in a PATCH."""
    locations = {"DELETE": ("query", "header"), "PATCH": ("body", "field")}.get(route.method, ())
    return [name for name, binding in route.bindings.items() if binding.location in locations]


def check_representable(route: Route, arguments: Mapping[str, Any], *, writes: bool) -> None:
    """Reject a value that would be omitted from the request, or that a back end could read as absent.

    An omitted filter widens the request: `DELETE /items?ids=1` becomes `DELETE /items`.
    """
    for name, value in arguments.items():
        binding = route.bindings[name]
        if binding.location in ("body", "field"):
            if route.media_type and not is_json(route.media_type):
                is_whole_form = binding.location == "body" and isinstance(value, dict)
                _check_form_fields(value if is_whole_form else {name: value}, binding)
        elif value is None:
            if name in route.required_parameters:
                raise build_empty_value_error(name)
            if writes:
                raise ToolError(
                    "INVALID_ARGUMENT",
                    f"{name} is null, which a {binding.location} parameter cannot represent.",
                    hint=f"Give {name} a value. Omit it only if the request should apply without it.",
                )
        elif not binding.as_json:
            rejects_blank = binding.location == "path" or (writes and not binding.allows_blank)
            if _contains_empty_value(value, rejects_blank):
                raise build_empty_value_error(name)


def _check_form_fields(fields: Mapping[str, Any], binding: Binding) -> None:
    for name, value in fields.items():
        if name in (binding.encodings or {}):
            is_lost = _contains_empty_value(value, rejects_blank=False)
        else:  # An object is sent as JSON, which represents anything inside it.
            is_lost = value is None or (isinstance(value, list) and (not value or None in value))
        if is_lost:
            raise ToolError(
                "INVALID_ARGUMENT",
                f"{name} is sent in a form, which cannot represent null or an empty list.",
                hint=f"Give {name} a value, or leave it out.",
            )


def _contains_empty_value(value: Any, rejects_blank: bool) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return not value or any(_contains_empty_value(item, rejects_blank) for item in value)
    return value is None or (rejects_blank and isinstance(value, str) and not value.strip())


def prepare_request(route: Route, arguments: Mapping[str, Any], extra_query: str = "") -> PreparedRequest:
    """`extra_query` is already percent-encoded."""
    copied = {
        name: arguments[binding.copied_from]
        for name, binding in route.bindings.items()
        if binding.copied_from in arguments
    }
    arguments = {**arguments, **copied}
    segments: dict[str, str] = {}
    query: list[str] = []
    headers = {"accept": route.accept}
    query_names = {
        binding.name for binding in route.bindings.values() if binding.location in ("query", "key")
    }
    query_names.update(pair.partition("=")[0] for pair in route.path.partition("?")[2].split("&"))
    for name, binding in route.bindings.items():
        value = arguments.get(name)
        if binding.as_json and value is not None:
            value = _encode_parameter_json(value)
        if binding.location == "path":
            if value in (None, "", [], [""], {}):  # That would address the whole collection.
                raise ToolError("INVALID_ARGUMENT", f"{name} may not be empty.")
            segments[binding.name] = _encode_path_segment(binding, value)
        elif binding.location == "header" and value is not None:
            headers[binding.name] = ",".join(
                _serialize_items(value, binding.explode, _to_text, binding.name, ",")
            )
        elif binding.location in ("query", "key"):
            query += _encode_query_pairs(binding, value, query_names)

    if extra_query:
        query.append(extra_query)
    target = PLACEHOLDER.sub(lambda match: segments[match[1]], route.path)
    if query:
        target += ("&" if "?" in route.path else "?") + "&".join(query)
    body = None
    if encoded_body := _encode_body(route, arguments):
        headers["content-type"], body = encoded_body
    return PreparedRequest(target, headers, body)


def _encode_body(route: Route, arguments: Mapping[str, Any]) -> tuple[str, bytes] | None:
    """Return the content type and the content, or None if the request has no body."""
    bindings = {
        name: binding for name, binding in route.bindings.items() if binding.location in ("body", "field")
    }
    values = [(binding, arguments[name]) for name, binding in bindings.items() if name in arguments]
    if route.media_type is None or not (values or route.requires_body):
        return None
    if values and values[0][0].location == "body":
        body = values[0][1]
    else:
        body = {binding.name: value for binding, value in values}
    if is_json(route.media_type):
        return route.media_type, encode_json(body)
    if route.media_type == MULTIPART:
        return _encode_multipart(
            (name, text) for name in body for text in _serialize_items(body[name], True, _to_text)
        )
    if route.media_type.lower().startswith(FORM):
        return route.media_type, _encode_form(body, list(bindings.values()))
    return route.media_type, _to_text(body).encode()


def _encode_form(fields: Mapping[str, Any], bindings: Sequence[Binding]) -> bytes:
    encodings = {
        name: encoding for binding in bindings for name, encoding in (binding.encodings or {}).items()
    }
    names = {*fields, *(binding.name for binding in bindings)}
    pairs: list[str] = []
    for name, value in fields.items():
        if isinstance(value, dict) and name not in encodings:  # With no declared style, it is sent as JSON.
            value = _to_text(value)
        pairs += _encode_query_pairs(Binding("field", name, *encodings.get(name, ())), value, names)
    return "&".join(pairs).encode()


def _encode_multipart(fields: Iterable[tuple[str, str]]) -> tuple[str, bytes]:
    """Return the content type and the body. The boundary is random, so no value can end its own part."""
    boundary = os.urandom(16).hex()
    body = ""
    for name, text in fields:
        header = f'Content-Disposition: form-data; name="{name.translate(_NAME_ESCAPES)}"'
        body += f"--{boundary}\r\n{header}\r\n\r\n{text}\r\n"
    return f"{MULTIPART}; boundary={boundary}", f"{body}--{boundary}--\r\n".encode()


def _encode_path_segment(binding: Binding, value: Any) -> str:
    prefix = {"label": ".", "matrix": ";"}.get(binding.style, "")
    delimiter = prefix if prefix and binding.explode else ","
    items = _serialize_items(value, binding.explode, _percent_encode, binding.name, delimiter)
    if binding.style == "matrix" and not (binding.explode and isinstance(value, dict)):
        prefix = f";{_percent_encode(binding.name)}="
        if binding.explode:
            delimiter = prefix
    return prefix + delimiter.join(items)


def _encode_query_pairs(binding: Binding, value: Any, sibling_names: set[str]) -> list[str]:
    if value is None or value in ([], {}):
        return []
    if binding.style == "deepObject":
        return list(_encode_deep_object(binding.name, value))
    name = _percent_encode(binding.name)
    if not binding.explode:
        delimiter = get_query_delimiter(binding.style)
        items = _serialize_items(value, False, _percent_encode, binding.name, delimiter)
        return [f"{name}={quote(delimiter, safe=',').join(items)}"]
    if not isinstance(value, dict):
        return [f"{name}={item}" for item in _serialize_items(value, True, _percent_encode)]
    # Each key becomes a separate parameter, which could override one that the server fixes.
    reserved_names = {_get_base_name(sibling) for sibling in sibling_names - {binding.name}}
    if any(_get_base_name(key) in reserved_names for key in value):
        raise ToolError("INVALID_ARGUMENT", f"A key of {binding.name} is the name of another parameter.")
    return [pair for key, item in value.items() for pair in _encode_deep_object(key, item, repeat=True)]


def _get_base_name(name: str) -> str:
    return name.partition("[")[0].strip().lower()


def _encode_deep_object(name: str, value: Any, repeat: bool = False) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            if "[" in key or "]" in key:
                raise ToolError(
                    "INVALID_ARGUMENT",
                    "An object key contains '[' or ']', which the API would read as nesting.",
                )
            yield from _encode_deep_object(f"{name}[{key}]", item)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _encode_deep_object(name if repeat else f"{name}[{index}]", item)
    elif value is not None:
        yield f"{_percent_encode(name)}={_percent_encode(value)}"


def _serialize_items(
    value: Any, explode: bool, encode: Callable[[Any], str], name: str = "", delimiter: str = ""
) -> list[str]:
    """`delimiter` is what the items of the parameter `name` will be joined with, if they are joined."""
    if isinstance(value, dict):
        if delimiter:
            _check_delimiter(name, [*value, *value.values()], delimiter)
        if delimiter and explode:
            _check_delimiter(name, list(value), "=")
        separator = "=" if explode else ","
        return [f"{encode(key)}{separator}{encode(item)}" for key, item in value.items() if item is not None]
    if not isinstance(value, list):
        value = [value]
    elif delimiter:
        _check_delimiter(name, value, delimiter)
    return [encode(item) for item in value if item is not None]


def _check_delimiter(name: str, items: list[Any], delimiter: str) -> None:
    """Percent-encoding does not protect a delimiter: most servers decode a value before they split it."""
    if any(delimiter in _to_text(item) for item in items):
        raise ToolError(
            "INVALID_ARGUMENT",
            f"An item of {name} contains {delimiter!r}, which the API would read as a separator.",
        )


def _encode_parameter_json(value: Any) -> str:
    """Return JSON in ASCII, which a header requires."""
    return re.sub(r"[^\x00-\x7e]+", lambda match: json.dumps(match[0])[1:-1], encode_json(value).decode())


def _percent_encode(value: Any) -> str:
    return quote(_to_text(value), safe="")


def _to_text(value: Any) -> str:
    return value if isinstance(value, str) else encode_json(value).decode()
