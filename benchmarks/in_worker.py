"""Times the app in the working directory inside Microsoft's Python worker, and prints the times as JSON."""

import asyncio
import json
import logging
import runpy
import time
from importlib import import_module
from pathlib import Path
from statistics import median

INVOCATIONS = 3000
TOOL = "get_order_status"
TRANSPORT = {"name": "http-streamable", "properties": {"headers": {}}}


async def main() -> None:
    # Run by path, because its package would load pytest, and with it modules that the app must pay for.
    host = runpy.run_path(str(Path(__file__).parents[1] / "tests/support/worker.py"))
    runtime = import_module("azure_functions_runtime")
    # The worker sends the app's log, which holds the audit records, to the Functions host.
    logging.basicConfig(filename="worker.log", filemode="w", level=logging.INFO)

    started_at = time.perf_counter()
    functions = await host["index_app"](runtime, str(Path.cwd()))
    import_seconds = time.perf_counter() - started_at

    [(function, parameter)] = [
        (function, binding["name"])
        for function in functions.values()
        for binding in map(json.loads, function.raw_bindings)
        if binding.get("toolName") == TOOL
    ]
    durations = []
    for number in range(INVOCATIONS):
        order_id = f"CMD-{number:06}"
        payload = json.dumps({"name": TOOL, "arguments": {"order_id": order_id}, "transport": TRANSPORT})
        started_at = time.perf_counter()
        result = await host["invoke_function"](runtime, function, parameter, {"string": payload}, {})
        durations.append(time.perf_counter() - started_at)
        if order_id not in result or "shipped" not in result:
            raise SystemExit(f"{TOOL} returned: {result}")
    print(json.dumps({"import": import_seconds, "first": durations[0], "later": median(durations)}))


if __name__ == "__main__":
    asyncio.run(main())
