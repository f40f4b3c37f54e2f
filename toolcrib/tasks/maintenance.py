"""The timer's work. Any number of instances may do it at once."""

import asyncio
import logging
from time import monotonic

from toolcrib.definitions.model import Tool
from toolcrib.middleware.deadline import get_invocation_seconds, get_max_timeout
from toolcrib.middleware.runtime import Runtime
from toolcrib.storage.keys import PARTITION
from toolcrib.storage.store import StoreError
from toolcrib.tasks import recovery
from toolcrib.writes import escalations, outcomes
from toolcrib.writes.claims import Claim, get_claims

log = logging.getLogger("toolcrib")

MAX_CONCURRENT_HOOKS = 32


async def run_maintenance(runtime: Runtime) -> None:
    hook_deadline = monotonic() + get_max_timeout(runtime.settings)
    try:
        async with asyncio.timeout(get_invocation_seconds(runtime.settings)):
            await escalations.flush_outbox(runtime)
            # Alerts first, so that slow hooks cannot delay them.
            async for claim in get_claims(runtime).iter_unknown():
                if not claim.escalated:
                    await outcomes.escalate(runtime, claim)
            await recovery.requeue_tasks(runtime)
            if purged := await runtime.store.purge(PARTITION, runtime.clock()):
                log.info("Purged %d expired rows.", purged)
            await _reconcile_claims(runtime, hook_deadline)
    except TimeoutError:
        log.warning("The timer stopped before functionTimeout. Its next run does the remaining work.")


async def _reconcile_claims(runtime: Runtime, deadline: float) -> None:
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_HOOKS)

    async def reconcile_claim(tool: Tool, claim: Claim) -> None:
        timeout = tool.response_timeout
        try:
            await outcomes.reconcile(tool, runtime, claim, min(monotonic() + timeout, deadline))
        except StoreError as error:
            log.warning("Attempt %s of %s could not be settled: %s", claim.id, tool.name, error)
        finally:
            semaphore.release()

    async with asyncio.TaskGroup() as group:
        async for claim in get_claims(runtime).iter_unknown():
            tool = runtime.tools.get(claim.tool)
            # A candidate that shares the store must not settle the live release's attempts.
            if tool is None or tool.reconcile_hook is None or claim.release != runtime.settings.release:
                continue
            # Acquired before the scan continues, so that waiting claims do not accumulate in memory.
            await semaphore.acquire()
            if monotonic() >= deadline:
                return
            group.create_task(reconcile_claim(tool, claim))
