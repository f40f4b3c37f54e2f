"""Retry a read or an idempotent write after a transient failure. Attempts never overlap."""

import asyncio
import math
import random

from toolcrib.content import Result
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.callee import Callee
from toolcrib.definitions.model import Definition, Tool
from toolcrib.errors import ToolError

DEFAULT_RETRIES = 2
INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 5
MAX_DELAY_BEFORE_FALLBACK_SECONDS = 0.5


def build_retry(tool: Definition, fallback_hook: Callee | None = None) -> Middleware | None:
    """Build the stage for the tool's own function, or for its `fallback_hook`."""
    if not isinstance(tool, Tool) or tool.effect == "write" or tool.retries == 0 or tool.is_builtin:
        return None
    max_retries = DEFAULT_RETRIES if tool.retries is None else tool.retries
    is_last_source = fallback_hook is [None, *tool.fallback_hooks][-1]
    max_delay_seconds = math.inf if is_last_source else MAX_DELAY_BEFORE_FALLBACK_SECONDS

    async def retry(context: CallContext, call_next: CallNext) -> Result:
        retry_count = 0
        while True:
            try:
                return await call_next(context)
            except ToolError as error:
                if retry_count == max_retries or not (error.is_transient and error.retry_in_call):
                    raise
                delay_seconds = _compute_delay(error, retry_count)
                if delay_seconds >= context.seconds_left or delay_seconds > max_delay_seconds:
                    error.retry_after_seconds = error.retry_after_seconds or math.ceil(delay_seconds)
                    raise
                await asyncio.sleep(delay_seconds)
            retry_count += 1
            context.record.retry_count += 1

    return retry


def _compute_delay(error: ToolError, retry_count: int) -> float:
    backoff_seconds: float = min(INITIAL_BACKOFF_SECONDS * 2 ** min(retry_count, 10), MAX_BACKOFF_SECONDS)
    # Jitter is added even to Retry-After, or every throttled call would return at the same instant.
    return (error.retry_after_seconds or 0) + backoff_seconds * random.uniform(0.5, 1)
