"""Each execution creates a file in LEDGER_DIRECTORY, then waits until a file `unblocked` exists there."""

import asyncio
import os
from pathlib import Path

import azure.functions as func

from toolcrib import Suite, register
from toolcrib.emulator import queue_triggers
from toolcrib.storage import sqlite

LEDGER_DIRECTORY = Path(os.environ["LEDGER_DIRECTORY"])
suite = Suite("jobs")
queue_triggers.VISIBILITY_TIMEOUT_SECONDS = 2
sqlite.BUSY_TIMEOUT_SECONDS = float(os.environ.get("SQLITE_WAIT_SECONDS", sqlite.BUSY_TIMEOUT_SECONDS))


@suite.tool(effect="write", background=True, name="pay")
@suite.tool(effect="read", background=True, name="count")
@suite.tool(effect="idempotent", background=True, name="sync")
@suite.tool(effect="write", background=True, name="newest")
async def record_execution(account: str) -> str:
    """Record the execution, then block."""
    (LEDGER_DIRECTORY / f"{account}.{os.urandom(8).hex()}").touch()
    print(f"Running {account}.", flush=True)
    while not (LEDGER_DIRECTORY / "unblocked").exists():  # noqa: ASYNC110
        await asyncio.sleep(0.02)
    return account


@suite.tool(effect="read", background=True)
async def echo(account: str) -> str:
    """Return the account immediately."""
    return account


app = func.FunctionApp()
server = register(app, suite)
if os.environ.get("IS_OLD_INSTANCE"):
    del server.tools["newest"]  # It can still be submitted, but this worker cannot run it.
