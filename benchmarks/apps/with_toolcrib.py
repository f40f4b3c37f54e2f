"""toolcrib, with default settings."""

from collections.abc import Callable, Iterable
from typing import Any

import azure.functions as func

from toolcrib import Suite, register


def build_app(tools: Iterable[Callable[..., Any]], *others: Suite) -> func.FunctionApp:
    suite = Suite("bench")
    for tool in tools:
        suite.tool(effect="read")(tool)
    app = func.FunctionApp()
    register(app, suite, *others)
    return app
