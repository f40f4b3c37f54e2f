"""Calling the operations of one API. This module is imported on the first call."""

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

from pydantic_core import to_jsonable_python

from toolcrib.context import current_context
from toolcrib.errors import ToolError
from toolcrib.http.client import HttpClient, RequestOptions
from toolcrib.http.messages import BackendError
from toolcrib.importers.openapi import responses
from toolcrib.importers.openapi.cache import DerivedData
from toolcrib.importers.openapi.links import Endpoint, LinkResolver, SourceCall, verify_cursor
from toolcrib.importers.openapi.requests import (
    CURSOR_ARGUMENT,
    check_representable,
    get_strict_null_names,
    prepare_request,
)
from toolcrib.importers.overrides import FixedNames, ToolConfig, get_provided_values
from toolcrib.importers.tool import ImportedTool
from toolcrib.screening.known_secrets import register_secret

MIN_WRITE_TIMEOUT_SECONDS = 600
"""A deadline does not cancel a write: within the lease, a late response still settles its claim."""


class Api:
    """Calls operations. `tools` maps each operation's key in `derived` to its tool."""

    def __init__(
        self,
        derived: DerivedData,
        tools: Mapping[str, tuple[ImportedTool, ToolConfig]],
        client: HttpClient,
        base_url: str,
        headers: Mapping[str, str],
    ) -> None:
        calls = derived.details["calls"]
        self._endpoints = {
            key: Endpoint(tool, config, calls[key]["route"]) for key, (tool, config) in tools.items()
        }
        self._links = LinkResolver(base_url, self._endpoints.values())
        self._client = client
        self._headers = headers

    def get_strict_null_names(self, key: str) -> list[str]:
        return get_strict_null_names(self._endpoints[key].route)

    async def call_operation(self, key: str, arguments: dict[str, Any]) -> Any:
        context = current_context.get()
        assert context is not None
        endpoint = self._endpoints[key]
        route, tool = endpoint.route, endpoint.tool
        writes = tool.effect != "read"
        fixed = _get_fixed_values(endpoint, arguments)
        client_arguments = {name: value for name, value in arguments.items() if name not in fixed}
        extra_query = ""
        if route.accepts_cursor and CURSOR_ARGUMENT in client_arguments:
            cursor = client_arguments.pop(CURSOR_ARGUMENT)
            path_arguments = endpoint.serialize_path_arguments(client_arguments)
            extra_query = verify_cursor(context, tool, path_arguments, cursor)
        fixed_names = FixedNames(route.fixed_names)
        for name, value in client_arguments.items():
            fixed_names.check_value(name, value)
        check_representable(route, client_arguments, writes=writes)
        check_representable(route, fixed, writes=False)  # The author may fix a blank string.
        try:
            target, headers, body = prepare_request(route, client_arguments | fixed, extra_query)
            "".join(headers.values()).encode()
        except UnicodeError:
            message = "An argument contains an unpaired UTF-16 surrogate."
            raise ToolError("INVALID_ARGUMENT", message) from None
        if any(name.lower() == "accept" for name in self._headers):
            del headers["accept"]
        # The server runs a copy of `tool`, whose default timeout may differ, so the call's deadline is used.
        timeout = context.seconds_left
        if writes:
            timeout = max(timeout, MIN_WRITE_TIMEOUT_SECONDS)
        options: RequestOptions = {"headers": headers, "writes": writes, "timeout": timeout}
        if body is not None:
            options["data"] = body
        try:
            response = await self._client.request(route.method, target, **options)
            content = responses.parse_response(response)
        except BackendError as error:
            if not (writes and error.response and responses.is_success(error.response)):
                responses.add_error_explanation(error, _iter_echoed_forms([fixed, dict(self._headers)]))
                if tool.effect == "idempotent" and not error.no_effect:
                    error.message += " The request may have been applied."
                raise
            response = error.response
            content = responses.describe_omitted_body(response, "is larger than the limit")
        call = SourceCall(context, endpoint, client_arguments, fixed)
        return responses.attach_metadata(content, self._links.describe_response(response, call))


def _get_fixed_values(endpoint: Endpoint, arguments: dict[str, Any]) -> dict[str, Any]:
    provided = get_provided_values(arguments, endpoint.config.injected)
    constants = {name: value for name, value in endpoint.config.constants.items() if value is not None}
    try:
        fixed: dict[str, Any] = to_jsonable_python(constants | provided)
    except ValueError:
        message = "An argument that the server sets cannot be serialized as JSON."
        raise ToolError("INTERNAL", message, no_effect=True) from None
    for name, value in fixed.items():
        if endpoint.route.bindings[name].location == "key":
            register_secret(str(value))
    return fixed


def _iter_echoed_forms(data: Any) -> Iterator[str]:
    """Yield each scalar in `data`, both plain and percent-encoded, as a back end may echo it."""
    if isinstance(data, dict | list):
        for item in data.values() if isinstance(data, dict) else data:
            yield from _iter_echoed_forms(item)
    elif not isinstance(data, bool | None):
        yield from (str(data), quote(str(data), safe=""))
