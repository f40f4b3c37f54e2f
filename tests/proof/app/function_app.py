"""Records each payment as a file in LEDGER_DIRECTORY. A write blocks forever at the step PAUSE_AT."""

import asyncio
import os
import time
from pathlib import Path

import azure.functions as func

from toolcrib import Approval, Attempt, Outcome, Suite, register
from toolcrib.context import current_context
from toolcrib.storage.store import Put

LEDGER_DIRECTORY = Path(os.environ["LEDGER_DIRECTORY"])
suite = Suite("bank")


async def pause_at(name):
    if name == os.environ.get("PAUSE_AT"):
        print("Paused.", flush=True)
        await asyncio.Event().wait()


def reconcile(account: str, attempt: Attempt) -> Outcome:
    if any(LEDGER_DIRECTORY.glob(f"{account}.{attempt.id}.*")):
        return Outcome.done(attempt.id)
    return Outcome.not_done()


@suite.tool(effect="write", reconcile=reconcile)
@suite.tool(effect="write", reconcile=reconcile, name="pay_approved", approval=Approval(role="approve"))
async def pay(account: str, attempt: Attempt) -> str:
    """Pay into an account."""
    await pause_at("before the effect")
    (LEDGER_DIRECTORY / f"{account}.{attempt.id}.{os.urandom(8).hex()}").touch()
    await pause_at("after the effect")
    return attempt.id


def get_skewed_time():
    context = current_context.get()
    return time.time() + float((context and context.get_header("x-seconds-ahead")) or 0)


async def commit_in_steps(partition, changes):
    commit_kind = "claim" if isinstance(changes[0], Put) else "result"
    await pause_at(f"before the {commit_kind}")
    versions = await commit(partition, changes)
    await pause_at(f"after the {commit_kind}")
    return versions


app = func.FunctionApp()
server = register(app, suite)
server.clock = get_skewed_time
commit, server.store.commit = server.store.commit, commit_in_steps
