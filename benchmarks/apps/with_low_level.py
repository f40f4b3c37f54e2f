"""The official SDK's low-level `Server`. It validates nothing itself, so pydantic checks the arguments."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from mcp import types
from mcp.server.lowlevel import Server
from pydantic import TypeAdapter, ValidationError, create_model
from pydantic_core import to_json

from benchmarks.apps.uvicorn_host import run_uvicorn


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        signature = inspect.signature(function)
        fields: dict[str, Any] = {
            name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
            for name, parameter in signature.parameters.items()
        }
        self.function = function
        self.arguments = create_model(function.__name__, **fields)
        self.returns = TypeAdapter(signature.return_annotation)
        self.definition = types.Tool(
            name=function.__name__,
            description=function.__doc__,
            input_schema=self.arguments.model_json_schema(),
            output_schema=self.returns.json_schema(mode="serialization"),
        )

    async def call(self, raw_arguments: dict[str, Any] | None) -> types.CallToolResult:
        try:
            arguments = self.arguments.model_validate(raw_arguments or {})
        except ValidationError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        data = self.returns.dump_python(await self.function(**vars(arguments)), mode="json")
        text = types.TextContent(text=to_json(data).decode())
        return types.CallToolResult(content=[text], structured_content=data)


def serve(functions: Iterable[Callable[..., Any]], port: int) -> None:
    tools = {function.__name__: Tool(function) for function in functions}
    listing = types.ListToolsResult(tools=[tool.definition for tool in tools.values()])

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return listing

    async def call_tool(context: object, params: types.CallToolRequestParams) -> types.CallToolResult:
        return await tools[params.name].call(params.arguments)

    server = Server(
        "bench",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        # Without this, the SDK lists every tool on each call.
        get_tool_input_schema=lambda name: tools[name].definition.input_schema,
    )
    run_uvicorn(server.streamable_http_app(stateless_http=True, json_response=True), port)
