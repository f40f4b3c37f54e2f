"""Builds tools from a frozen contract. Each forwards its calls to the upstream server."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from toolcrib.context import current_context
from toolcrib.definitions.model import Definition
from toolcrib.errors import DefinitionError, ToolError
from toolcrib.http.client import Credential
from toolcrib.importers.overrides import (
    FixedNames,
    NestedFixedNameError,
    Overrides,
    build_unknown_name_error,
    get_provided_values,
)
from toolcrib.importers.tool import ImportedTool, build_published_schema
from toolcrib.importers.upstream import errors, schemas
from toolcrib.importers.upstream.results import UpstreamResult, UpstreamReturns
from toolcrib.importers.upstream.server import FrozenContract, UpstreamServer
from toolcrib.middleware.results import strip_hidden_characters
from toolcrib.protocol.client import RequestFailedError
from toolcrib.protocol.contract import ContractError, Entry, get_controls

logger = logging.getLogger("toolcrib")

DEFAULT_MAX_RESPONSE_BYTES = 10_000_000


def import_mcp_server(
    suite_name: str,
    *,
    url: str,
    contract: Path,
    tools: Sequence[str] | None = None,
    overrides: Mapping[str, Mapping[str, Any]] | None = None,
    credential: Credential | None = None,
    headers: Mapping[str, str] | None = None,
    defaults: Mapping[str, Any],
) -> tuple[list[Definition], dict[str, str]]:
    """Build the tools of `Suite.from_mcp`, which documents the parameters. No request is sent.

    Also returns the reason for each tool that cannot be served, by name.
    """
    try:
        frozen = FrozenContract.load(contract)
    except ContractError as error:
        raise DefinitionError(f"Suite {suite_name!r}: {error}") from None
    assert isinstance(frozen, FrozenContract)
    served_names = _select_tools(suite_name, frozen, tools)
    options = Overrides(suite_name, overrides, defaults, frozen.tools)
    max_response_bytes = _compute_response_limit([defaults, *(overrides or {}).values()])
    try:
        server = UpstreamServer(
            url,
            frozen,
            served_names,
            name=f"the {suite_name} server",
            credential=credential,
            headers=headers,
            max_response_bytes=max_response_bytes,
        )
    except ValueError as error:
        raise DefinitionError(f"Suite {suite_name!r} cannot use its url= or headers=. {error}") from None

    definitions: list[Definition] = []
    skipped = {}
    nested_names = []
    for name in served_names:
        try:
            definitions.append(_build_tool(frozen.tools[name], server, options, url))
        except DefinitionError:
            raise
        except schemas.SCHEMA_ERRORS as error:
            if isinstance(error, NestedFixedNameError):
                nested_names.append(error.name)
            skipped[name] = f"Its input schema cannot be used: {error}."
            logger.warning("Suite %r leaves out %r. %s", suite_name, name, skipped[name])
    options.check_unused_defaults(nested_names)
    return definitions, skipped


def _select_tools(suite_name: str, frozen: FrozenContract, allowed_names: Sequence[str] | None) -> list[str]:
    if isinstance(allowed_names, str):
        raise DefinitionError(f"tools= takes a list: tools=[{allowed_names!r}].")
    for name in allowed_names or ():
        if name not in frozen.tools:
            raise build_unknown_name_error(
                f"The contract of suite {suite_name!r} has no tool", name, frozen.tools
            )
    if allowed_names is not None:
        return list(dict.fromkeys(allowed_names))
    # A toolcrib server's search tools would call its other tools without the overrides given here.
    has_tool_search = any("catalog" in get_controls(entry) for entry in frozen.tools.values())
    search_tools = ("tool_search", "call_tool", "call_write_tool") if has_tool_search else ()
    return [name for name in frozen.tools if name not in search_tools]


def _compute_response_limit(options: list[Mapping[str, Any]]) -> int:
    """Allow for the largest result limit of any tool, in Base64 or as both text and data."""
    limits = [
        tool_options.get(name)
        for tool_options in options
        for name in ("max_result_bytes", "max_binary_bytes")
    ]
    return max([DEFAULT_MAX_RESPONSE_BYTES, *(4 * limit for limit in limits if isinstance(limit, int))])


def _build_tool(entry: Entry, server: UpstreamServer, options: Overrides, url: str) -> ImportedTool:
    name = entry["name"]
    if not to_json(entry).isascii():  # The reviewer could not see hidden characters.
        entry = strip_hidden_characters(entry)
    enforced_schema = schemas.build_input_schema(entry.get("inputSchema"))
    published_schema = build_published_schema(enforced_schema)
    description = str(entry.get("description") or entry.get("title") or "").strip() or f"Run {entry['name']}."
    choice = options.resolve_config(
        name, published_schema["properties"], effect="write", untrusted=True, description=description
    )
    if choice.fixed_names:
        enforced_schema = schemas.remove_arguments(enforced_schema, choice.fixed_names, enforced_schema)
        published_schema = build_published_schema(enforced_schema)
    fixed_names = FixedNames(options.get_fixed_names(name))
    fixed_names.check_schema("the arguments", enforced_schema, enforced_schema)
    is_toolcrib_write = get_controls(entry).get("effect") == "write"

    async def forward_call(**arguments: Any) -> UpstreamResult:
        context = current_context.get()
        assert context is not None
        provided_values = get_provided_values(arguments, choice.injected)
        caller_arguments = {key: value for key, value in arguments.items() if key not in provided_values}
        fixed_names.check_value("the arguments", caller_arguments)
        try:
            result = await server.call_tool(
                name, arguments | choice.constants, context, writes=tool.effect != "read"
            )
        except errors.ListingError as error:
            raise await errors.translate_listing_error(error.rpc_error, tool, context) from None
        except RequestFailedError as error:
            raise await errors.translate_request_error(error.exchange, tool, context) from None
        if result.get("isError"):
            raise await errors.translate_error_result(
                result, tool, context, is_toolcrib_write=is_toolcrib_write
            )
        if result.get("resultType", "complete") != "complete":
            raise ToolError("UPSTREAM_ERROR", "The upstream tool requested input, which cannot be forwarded.")
        return UpstreamResult(result)

    tool = ImportedTool(
        function=forward_call,
        published_input=published_schema,
        load_input=lambda: enforced_schema,
        injected=choice.injected,
        target={"url": url, "operation": name, "fixed": choice.constants},
        explicit_returns=UpstreamReturns(schemas.build_output_schemas(entry.get("outputSchema"))),
        **choice.fields,
    )
    return tool
