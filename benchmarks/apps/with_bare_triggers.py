"""A bare `@app.mcp_tool()` for each tool: no validation, no structured result and no audit record."""

from collections.abc import Callable, Iterable
from typing import Any

import azure.functions as func


def build_app(tools: Iterable[Callable[..., Any]]) -> func.FunctionApp:
    app = func.FunctionApp()
    for tool in tools:
        app.mcp_tool()(tool)
    return app
