"""toolcrib with two more tools, which keep per-caller state."""

from collections.abc import Callable, Iterable
from typing import Any

import azure.functions as func

from benchmarks.apps import with_toolcrib
from benchmarks.shop import get_order_status
from toolcrib import Cache, RateLimit, Suite


def build_app(tools: Iterable[Callable[..., Any]]) -> func.FunctionApp:
    suite = Suite("stateful")
    suite.tool(effect="read", name="cached_status", cache=Cache(3600))(get_order_status)
    suite.tool(effect="read", name="limited_status", rate_limit=RateLimit(100_000, per=360_000))(
        get_order_status
    )
    return with_toolcrib.build_app(tools, suite)
