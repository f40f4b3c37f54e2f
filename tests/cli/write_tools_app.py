"""An app whose writes need approval or have an unknown outcome."""

import json
from urllib.parse import urlsplit

from tests.emulator.raw_client import RawClient, encode_request

APP = '''\
import asyncio
from pathlib import Path
import azure.functions as func
from toolcrib import Approval, Suite, register

suite = Suite("orders")

def log_execution(line):
    with Path(__file__).with_name("executions.txt").open("a") as file:
        print(line, file=file)

@suite.tool(effect="write", same_action=["order_id", "amount"], approval=Approval(role="orders.approve"))
async def refund_order(order_id: str, amount: float, reason: str = "") -> str:
    """Refund part or all of one delivered order."""
    log_execution(order_id)
    return "refunded"

@suite.tool(effect="write")
async def restart_job(job_id: str) -> str:
    """Restart a job."""
    log_execution(job_id)
    raise ConnectionError

@suite.tool(effect="write", timeout=0.5)
async def slow_write() -> str:
    """Finish after the deadline."""
    await asyncio.sleep(2)
    log_execution("slow")
    return "done"

app = func.FunctionApp()
register(app, suite)
'''


def read_executions(directory):
    path = directory / "executions.txt"
    return path.read_text().split() if path.exists() else []


def call_tool(server, tool, token=None, **arguments):
    """Return the tool's error, or else its structured result."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    response = RawClient(urlsplit(server.url).port).post(
        encode_request("tools/call", name=tool, arguments=arguments), headers
    )
    result = response.message["result"]
    if result.get("isError"):
        return json.loads(result["content"][0]["text"])
    return result["structuredContent"]
