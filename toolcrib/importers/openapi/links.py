"""The response headers that a next call depends on, with each URL resolved to a tool and its arguments.

Query parameters that no argument can represent go in a cursor, which is signed so that the model cannot
add parameters of its own.
"""

import hmac
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote, unquote, unquote_plus, urljoin, urlsplit

from toolcrib.config.settings import Settings
from toolcrib.context import CallContext
from toolcrib.definitions.model import Tool
from toolcrib.errors import ToolError
from toolcrib.http.messages import HttpResponse
from toolcrib.http.urls import BaseUrl
from toolcrib.importers.openapi.requests import (
    CURSOR_ARGUMENT,
    PLACEHOLDER,
    Binding,
    Route,
    get_query_delimiter,
)
from toolcrib.importers.overrides import ToolConfig
from toolcrib.importers.tool import ImportedTool
from toolcrib.schema.canonical import compute_digest
from toolcrib.schema.coercion import Coercer
from toolcrib.schema.exact import Schema, get_member_schema, list_branches
from toolcrib.schema.exact_json import encode_json
from toolcrib.storage.encryption import KEY_SETTING, EncryptionKeyError, derive_keys

log = logging.getLogger("toolcrib")

_PAGE_RELATIONS = ("next", "prev", "previous", "first", "last")
_URL_HEADERS = ("location", "operation-location", "azure-asyncoperation")
_PAGING_HEADER = re.compile(
    r"content-range|.*(continuation.*|cursor|next-?(page|link|token|marker|offset).*|has-?more)"
    r"|(x-)?(.*-)?total(-?(count|pages|items|results|records))?|x-pagination.*"
)
_INCOMPLETE_STATUSES = {
    202: "The request was accepted, and may not have finished.",
    206: "This is only a part of the content.",
}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,30}")
_SIGNATURE_LENGTH = 24
_DERIVATION_CONTEXT = b"toolcrib link cursor 1"


@dataclass
class Endpoint:
    """One served operation. `tool` is the suite's definition, of which each server runs a copy."""

    tool: ImportedTool
    config: ToolConfig
    cached_route: dict[str, Any]

    @cached_property
    def route(self) -> Route:
        route = self.cached_route
        bindings = {name: Binding(*values) for name, values in route["bindings"].items()}
        return Route(**route)._replace(bindings=bindings)

    def is_fixed(self, argument: str) -> bool:
        return argument in self.config.fixed_names or bool(self.route.bindings[argument].copied_from)

    def serialize_path_arguments(self, arguments: Mapping[str, Any]) -> str:
        """Return the same text for the path arguments before and after argument coercion."""
        names = [name for name, binding in self.route.bindings.items() if binding.location == "path"]
        values = {name: arguments[name] for name in names if name in arguments}
        coerced = Coercer(keeps_digits=True).coerce_fields(values, self.tool.published_input, (), [])
        return encode_json(coerced).decode()

    def match_path(self, path: str) -> dict[str, str] | None:
        """Return the decoded value of each path parameter, or None if `path` is another operation's."""
        templates = self.route.path.partition("?")[0].rstrip("/").split("/")
        segments = path.rstrip("/").split("/")
        if len(templates) != len(segments):
            return None
        values: dict[str, str] = {}
        for template, segment in zip(templates, map(unquote, segments), strict=True):
            parts = PLACEHOLDER.split(template)
            # Atomic groups, so that several placeholders in one segment cannot cause backtracking.
            pattern = re.escape(parts[0])
            pattern += "".join(f"(?>(.+?){re.escape(literal)})" for literal in parts[2:-1:2])
            if len(parts) > 1:
                pattern += f"(.+){re.escape(parts[-1])}"
            if not (match := re.fullmatch(pattern, segment, re.IGNORECASE)):
                return None
            values.update(zip(parts[1::2], match.groups(), strict=True))
        return values


class SourceCall(NamedTuple):
    """The call whose response contains the links."""

    context: CallContext
    endpoint: Endpoint
    arguments: Mapping[str, Any]
    fixed_values: Mapping[str, Any]


class LinkResolver:
    """Resolves URLs to tool calls. `endpoints` are all the operations of one suite."""

    def __init__(self, base_url: str, endpoints: Collection[Endpoint]) -> None:
        self._base = BaseUrl(base_url)
        self._endpoints = endpoints

    def describe_response(self, response: HttpResponse, call: SourceCall) -> dict[str, Any]:
        """Return what the model needs besides the body; nothing for an ordinary, complete response."""
        metadata: dict[str, Any] = {}
        links = response.links
        for relation in _PAGE_RELATIONS:
            if relation in links:
                metadata[relation] = self._describe_url(links[relation], response, call, call.arguments)
        for name in _URL_HEADERS:
            if url := response.headers.get(name):
                metadata[name.replace("-", "_")] = self._describe_url(url, response, call, None)
        headers = {
            name.lower(): _escape_header(value)
            for name, value in response.headers.items()
            if value and self._is_relevant(name.lower())
        }
        if headers:
            metadata["headers"] = headers
        if response.status in _INCOMPLETE_STATUSES:
            metadata["note"] = _INCOMPLETE_STATUSES[response.status]
        elif "next" in metadata:
            metadata["note"] = "This is one page, and there are more."
        if metadata or response.status == 303:
            return {"status": response.status} | metadata
        return {}

    def _is_relevant(self, header: str) -> bool:
        if header == "etag":
            return self._accepts_etag
        return header == "retry-after" or bool(_PAGING_HEADER.fullmatch(header))

    @cached_property
    def _accepts_etag(self) -> bool:
        bindings = (binding for endpoint in self._endpoints for binding in endpoint.route.bindings.values())
        return any(
            binding.location == "header" and binding.name.lower() == "if-match" for binding in bindings
        )

    @cached_property
    def _link_targets(self) -> list[Endpoint]:
        """The GET operations. A literal path such as /users/me takes precedence over /users/{id}."""
        endpoints = [endpoint for endpoint in self._endpoints if endpoint.route.method == "GET"]
        return sorted(endpoints, key=lambda endpoint: endpoint.route.path.count("{"))

    def _describe_url(
        self, url: str, response: HttpResponse, call: SourceCall, page_arguments: Mapping[str, Any] | None
    ) -> dict[str, Any]:
        """`page_arguments` are those of the call, if `url` is another page of its result."""
        source = call.endpoint
        url = _escape_header(url)
        description: dict[str, Any] = {"url": _remove_fixed_parameters(url, source)}
        try:
            absolute_url = urljoin(response.url, url)
            path = self._base.get_relative_path(absolute_url)
            query = urlsplit(absolute_url).query
        except ValueError:
            return description | {"note": "This URL is outside the API, so no tool can request it."}
        note = "No tool of this server requests this URL."
        for endpoint, path_values in self._find_endpoints(path, source, page_arguments):
            description["url"] = _remove_fixed_parameters(description["url"], endpoint)
            try:
                arguments = _build_arguments(endpoint, path_values, query, call)
            except ValueError as error:
                note = f"No tool can request this URL: {error}."
                continue
            if endpoint is source and page_arguments is not None:
                arguments = _get_non_url_arguments(source, page_arguments) | arguments
            return description | {"tool": endpoint.tool.name, "arguments": arguments}
        return description | {"note": note}

    def _find_endpoints(
        self, path: str, source: Endpoint, page_arguments: Mapping[str, Any] | None
    ) -> Iterator[tuple[Endpoint, dict[str, str]]]:
        can_page = page_arguments is not None and source.tool.effect == "read"
        for endpoint in [source, *self._link_targets] if can_page else self._link_targets:
            if (path_values := endpoint.match_path(path)) is not None:
                yield endpoint, path_values


def _build_arguments(
    endpoint: Endpoint, path_values: Mapping[str, str], query: str, call: SourceCall
) -> dict[str, Any]:
    """Return the arguments with which `endpoint` requests this URL. Raises ValueError if there are none."""
    route = endpoint.route
    literal_names = parse_qs(route.path.partition("?")[2], keep_blank_values=True)
    raw_pairs: dict[str, list[str]] = {}
    for pair in filter(None, query.split("&")):
        if (name := unquote_plus(pair.partition("=")[0])) not in literal_names:
            raw_pairs.setdefault(name, []).append(pair)

    arguments = {}
    for name, binding in route.bindings.items():
        if binding.location == "path":
            if binding.style != "simple":
                raise ValueError(f"its path parameter {binding.name!r} has the style {binding.style!r}")
            texts = [path_values[binding.name]]
            if endpoint.is_fixed(name):
                _check_fixed_value(endpoint, name, texts, call)
                continue
        elif binding.location == "query" and binding.name in raw_pairs and not endpoint.is_fixed(name):
            try:
                texts = _decode_values(raw_pairs[binding.name], errors="strict")
            except UnicodeDecodeError:
                if name in route.required_parameters or not route.accepts_cursor:
                    raise ValueError(f"the value of {binding.name!r} is not UTF-8") from None
                continue  # The cursor carries the original bytes.
            del raw_pairs[binding.name]
        else:
            continue
        if texts != [""]:
            arguments[name] = _convert_texts(
                texts, binding, endpoint.tool.published_input["properties"][name]
            )

    fixed_arguments = _get_fixed_arguments(endpoint)
    source_fixed_arguments = _get_fixed_arguments(call.endpoint)
    for name in list(raw_pairs):
        if argument := fixed_arguments.get(name.casefold()):
            _check_fixed_value(endpoint, argument, _decode_values(raw_pairs.pop(name)), call)
        elif name.casefold() in source_fixed_arguments:  # A cursor would disclose the value.
            raise ValueError(f"the server fixes {name!r}, which {endpoint.tool.name} does not send")

    if raw_pairs and route.accepts_cursor:
        remainder = "&".join(pair for pairs in raw_pairs.values() for pair in pairs)
        remainder = quote(remainder, safe="%&=+;,:/?@!$'()*")
        path_arguments = endpoint.serialize_path_arguments(arguments)
        cursor = create_cursor(call.context, endpoint.tool, path_arguments, remainder, call.endpoint.tool)
        arguments[CURSOR_ARGUMENT] = cursor
    elif raw_pairs:
        raise ValueError(f"the API's document does not declare the parameter {min(raw_pairs)!r:.80}")
    return arguments


def _decode_values(raw_pairs: list[str], errors: str = "replace") -> list[str]:
    return [unquote_plus(pair.partition("=")[2], errors=errors) for pair in raw_pairs]


def _get_fixed_arguments(endpoint: Endpoint) -> dict[str, str]:
    """Map the case-folded name of each fixed parameter to its argument."""
    bindings = endpoint.route.bindings
    return {binding.name.casefold(): name for name, binding in bindings.items() if endpoint.is_fixed(name)}


def _check_fixed_value(endpoint: Endpoint, name: str, texts: list[str], call: SourceCall) -> None:
    """Raise ValueError if `endpoint` would send another value than `texts` for the fixed argument `name`."""
    binding = endpoint.route.bindings[name]
    name = binding.copied_from or name
    value = endpoint.config.constants.get(name)
    provider = endpoint.config.injected.get(name)
    if provider is not None and provider == call.endpoint.config.injected.get(name):
        value = call.fixed_values.get(name)
    # An API may mask a credential in its links, and an object has no single spelling.
    if value is None or binding.location == "key" or binding.as_json or isinstance(value, dict):
        return
    if isinstance(value, list | tuple):
        texts = [item for text in texts for item in text.split(get_query_delimiter(binding.style))]
    else:
        value = [value]
    if {text.casefold() for text in texts} != {str(item).casefold() for item in value}:
        raise ValueError(f"the server fixes {binding.name!r} to another value")


def _convert_texts(texts: list[str], binding: Binding, schema: Schema) -> Any:
    if schema.get("type") != "array" or binding.as_json:
        return _convert_text(texts[-1], schema)
    if not binding.explode:
        texts = [item for text in texts for item in text.split(get_query_delimiter(binding.style))]
    return [_convert_text(text, get_member_schema(schema, 0)) for text in texts]


def _convert_text(text: str, schema: Schema) -> Any:
    """Any other value stays text, which argument coercion converts without loss."""
    types = {branch.get("type") for branch in list_branches(schema)}
    if types & {"integer", "number"} and _INTEGER.fullmatch(text):
        return int(text)
    if "boolean" in types and text.lower() in ("true", "false"):
        return text.lower() == "true"
    return text


def _get_non_url_arguments(endpoint: Endpoint, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A page's URL does not repeat the headers or the body of the request."""
    bindings = endpoint.route.bindings
    return {
        name: value for name, value in arguments.items() if bindings[name].location not in ("query", "path")
    }


def _remove_fixed_parameters(url: str, endpoint: Endpoint) -> str:
    """An API repeats the request's query in its links, including keys and other fixed values."""
    fixed = _get_fixed_arguments(endpoint)
    address, _, query = url.partition("?")
    pairs = [
        pair for pair in query.split("&") if unquote_plus(pair.partition("=")[0]).casefold() not in fixed
    ]
    return f"{address}?{'&'.join(pairs)}" if any(pairs) else address


def _escape_header(value: str) -> str:
    """aiohttp decodes invalid UTF-8 to surrogates, which JSON cannot carry."""
    return re.sub(r"[^ -~]+", lambda match: quote(match[0], errors="surrogateescape"), value)


class _CursorKeys:
    """One server's signing keys. The first one signs, and each of them verifies."""

    def __init__(self, settings: Settings) -> None:
        self.keys = [os.urandom(32)]
        if configured_keys := settings.environment.get(KEY_SETTING, "").strip():
            try:
                self.keys = derive_keys(configured_keys, _DERIVATION_CONTEXT)
            except EncryptionKeyError as error:
                # Raising would fail a call whose request, possibly a write, has already succeeded.
                log.error("Link cursors are valid only on this instance. %s", error)


def create_cursor(
    context: CallContext, tool: Tool, path_arguments: str, query: str, source_tool: Tool
) -> str:
    """Sign the percent-encoded `query` for `tool`, during a call of `source_tool`."""
    caller, scope = _get_call_identity(context)
    if any(options and options.shared for options in (source_tool.cache, source_tool.last_good)):
        caller = []  # Other callers receive this result from the cache.
    if tool is not source_tool and _get_scope_providers(tool) != _get_scope_providers(source_tool):
        scope = []  # A call of `tool` could not reproduce this call's digest.
    return _sign_query(_get_keys(context)[0], query, tool.name, path_arguments, caller, scope)


def verify_cursor(context: CallContext, tool: Tool, path_arguments: str, cursor: str) -> str:
    """Return the query in `cursor`. Raises INVALID_ARGUMENT unless `create_cursor` made it."""
    query = cursor.partition("~")[2]
    current_caller, current_scope = _get_call_identity(context)
    if cursor.isascii():
        for key, caller, scope in product(_get_keys(context), (current_caller, []), (current_scope, [])):
            if hmac.compare_digest(cursor, _sign_query(key, query, tool.name, path_arguments, caller, scope)):
                return query
    raise ToolError(
        "INVALID_ARGUMENT",
        f"{CURSOR_ARGUMENT} was changed, belongs to another tool, path, caller or scope, or has expired.",
        hint="Copy it exactly from the result that gave it, or repeat that call for a new one.",
    )


def _get_call_identity(context: CallContext) -> tuple[list[object], list[object]]:
    """Return the caller id and the scope digest, each in a list. An empty list is signed as unrestricted."""
    return [context.caller.id], [context.scope and context.scope.digest]


def _get_scope_providers(tool: Tool) -> dict[str, object]:
    return {name: dependency.marker.provider for name, dependency in tool.scope.items()}


def _sign_query(key: bytes, query: str, *bound_values: object) -> str:
    signature = hmac.new(key, compute_digest(query, *bound_values).encode(), "sha256").hexdigest()
    return f"{signature[:_SIGNATURE_LENGTH]}~{query}"


def _get_keys(context: CallContext) -> list[bytes]:
    resources = context.resources
    return resources.get(_CursorKeys, lambda: _CursorKeys(resources.get(Settings))).keys
