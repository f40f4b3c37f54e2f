"""The built-in tools of tool search, and its catalog resource."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field
from pydantic_core import to_json

from toolcrib.content import Result, build_text_block
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.listing import describe_tool, get_published_description
from toolcrib.definitions.model import DEFAULT_MAX_RESULT_BYTES, Definition, Resource, Tool
from toolcrib.errors import ToolError
from toolcrib.middleware.admission import build_kill_switch, is_authorized
from toolcrib.middleware.runtime import Runtime, compose
from toolcrib.storage.store import StoreError
from toolcrib.text import find_similar

MAX_SUGGESTIONS = 3
CATALOG_URI = "toolcrib://catalog"
MAX_RESULTS = 10
MAX_QUERY_LENGTH = 2000

Query = Annotated[
    str,
    Field(
        min_length=1, max_length=MAX_QUERY_LENGTH, description="What you want to do, in a few plain words."
    ),
]
Limit = Annotated[int, Field(ge=1, le=MAX_RESULTS, description="How many tools to return.")]
Name = Annotated[str, Field(max_length=200, description="The tool's name, as tool_search gave it.")]
Arguments = Annotated[dict[str, Any] | None, Field(description="As the tool's inputSchema describes them.")]


class FoundTool(BaseModel):
    name: str
    description: str
    input_schema: dict[str, Any] = Field(alias="inputSchema")
    call_with: Literal["call_tool", "call_write_tool"]


class FoundTools(BaseModel):
    tools: list[FoundTool]


class SearchTool(Tool):
    is_searchable = False

    @property
    def controls(self) -> dict[str, Any]:
        return super().controls | {"catalog": CATALOG_URI}


class DispatchTool(Tool):
    """`call_tool` or `call_write_tool`."""

    is_searchable = False
    requires_same_action = False

    @property
    def has_decimals(self) -> bool:
        return True  # The target tool may have decimal parameters.

    @property
    def controls(self) -> dict[str, Any]:
        """The safeguards are those of the tool that it calls."""
        return {"effect": self.effect}


def build_search_definitions() -> list[Definition]:
    def build_fields(function: Callable[..., Any], output_type: Any) -> dict[str, Any]:
        name = function.__name__
        return {"function": function, "name": name, "suite": "toolcrib", "builtin_output_type": output_type}

    return [
        SearchTool(effect="read", **build_fields(tool_search, FoundTools)),
        DispatchTool(effect="read", **build_fields(call_tool, Any)),
        DispatchTool(effect="write", **build_fields(call_write_tool, Any)),
        Resource(uri=CATALOG_URI, **build_fields(tool_catalog, dict[str, Any])),
    ]


# These results are not screened: they contain what `tools/list` would, and schemas must stay exact.
async def tool_search(context: CallContext, runtime: Runtime, query: Query, limit: Limit = 5) -> Result:
    """Find tools for a task, best first. This server has more tools than it lists, so search before you
    conclude that something cannot be done. Search for one step at a time; if nothing fits, try other words.
    """
    from toolcrib.search.finder import ToolFinder

    finder = runtime.resources.get(ToolFinder, lambda: ToolFinder(runtime))
    tools = await finder.find_tools(query, limit, _build_usable_filter(runtime, context))
    entries = [_encode_match(tool) for tool in tools]
    # The best match is always sent, since its tool could otherwise never be found.
    while len(entries) > 1 and sum(map(len, entries)) > DEFAULT_MAX_RESULT_BYTES:
        entries.pop()
    text = (b'{"tools":[' + b",".join(entries) + b"]}").decode()
    return Result([build_text_block(text)], text)


async def call_tool(
    context: CallContext, runtime: Runtime, name: Name, arguments: Arguments = None
) -> Result:
    """Call a tool that tool_search found and that only reads."""
    raise await _explain_failed_dispatch(runtime, context, name)


async def call_write_tool(
    context: CallContext, runtime: Runtime, name: Name, arguments: Arguments = None
) -> Result:
    """Call a tool that tool_search found and that changes something."""
    raise await _explain_failed_dispatch(runtime, context, name)


async def tool_catalog(runtime: Runtime) -> Result:
    """Every unlisted tool, for checking the server's contract. It is large: use tool_search instead."""
    return Result.from_text(await asyncio.to_thread(encode_catalog, runtime))


def encode_catalog(runtime: Runtime) -> str:
    """Return the hidden tools as JSON text, with the fields that the extension would list."""
    entries = [describe_tool(tool) for tool in runtime.hidden_tools]
    for entry in entries:
        entry.pop("title", None)
        del entry["annotations"]
    return to_json({"tools": entries}, inf_nan_mode="null").decode()


def build_dispatch(dispatcher: DispatchTool, runtime: Runtime) -> Middleware:
    """Pass a call to the named tool's whole chain, or else to the dispatcher's own, which reports why not."""
    ignored_names = runtime.ignored_arguments.difference(dispatcher.parameters.schema["properties"])
    tools = _index_tools(runtime)

    async def forward(context: CallContext) -> Result:
        raw_arguments = {
            name: value for name, value in context.raw_arguments.items() if name not in ignored_names
        }
        arguments = dispatcher.parameters.validate_arguments(raw_arguments)
        tool = _find_target(dispatcher, tools, arguments["name"])
        return await runtime.call(tool, arguments["arguments"] or {}, context.headers)

    forward_if_enabled = compose([build_kill_switch(dispatcher, runtime)], forward)

    async def dispatch(context: CallContext, call_next: CallNext) -> Result:
        # A chain returns its failures, so an exception here means that no tool was reached.
        with suppress(ToolError, StoreError):
            return await forward_if_enabled(context)
        return await call_next(context)

    return dispatch


async def _explain_failed_dispatch(runtime: Runtime, context: CallContext, name: str) -> ToolError:
    context.effects.has_started = False  # No tool ran.
    tools = _index_tools(runtime)
    try:
        _find_target(runtime.tools[context.tool_name], tools, name)
    except ToolError as error:
        if error.code == "NOT_FOUND":
            usable_names = [
                tool.name for tool in filter(_build_usable_filter(runtime, context), tools.values())
            ]
            if suggestions := await asyncio.to_thread(_suggest_names, name, usable_names):
                error.hint = f"Did you mean {' or '.join(suggestions)}? If not, use tool_search."
                error.details = {"suggestions": suggestions}
        return error
    return ToolError("UNAVAILABLE", f"{context.tool_name} was switched off a moment ago. Nothing ran.")


def _index_tools(runtime: Runtime) -> dict[str, Tool]:
    """By name in lower case, since the extension ignores case too."""
    return {name.lower(): tool for name, tool in runtime.tools.items() if tool.is_searchable}


def _find_target(dispatcher: Tool, tools: dict[str, Tool], name: str) -> Tool:
    tool = tools.get(name.strip().lower())
    if tool is None:
        raise ToolError("NOT_FOUND", "There is no tool of that name.", hint="Find it with tool_search.")
    if dispatcher.effect == "read" and tool.effect != "read":
        raise ToolError(
            "INVALID_ARGUMENT",
            f"{tool.name} changes something, and {dispatcher.name} only reads. Use call_write_tool.",
            hint="Call call_write_tool with the same name and arguments.",
        )
    return tool


def _build_usable_filter(runtime: Runtime, context: CallContext) -> Callable[[Tool], bool]:
    caller, disabled_tools = context.caller, runtime.switches.disabled
    return lambda tool: is_authorized(caller, tool, runtime) and tool.name.lower() not in disabled_tools


def _encode_match(tool: Tool) -> bytes:
    match = {
        "name": tool.name,
        "description": get_published_description(tool),
        "inputSchema": tool.parameters.published,
        "call_with": "call_tool" if tool.effect == "read" else "call_write_tool",
    }
    return to_json(match, inf_nan_mode="null")


def _suggest_names(unknown_name: str, names: list[str]) -> list[str]:
    unknown_name = unknown_name.strip().lower()
    # Models often drop a suite's prefix, or add the client's.
    prefixed = [
        name
        for name in names
        if name.lower().endswith(f"_{unknown_name}") or unknown_name.endswith(f"_{name.lower()}")
    ]
    similar = find_similar(unknown_name, names, limit=MAX_SUGGESTIONS)
    return list(dict.fromkeys([*prefixed, *similar]))[:MAX_SUGGESTIONS]
