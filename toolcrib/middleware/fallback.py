"""When a read fails transiently, try the next source, and say so in the result."""

from time import monotonic

from msgspec.structs import replace

from toolcrib.content import Result, build_text_block
from toolcrib.context import CallContext, CallNext, Middleware
from toolcrib.definitions.callee import Callee
from toolcrib.definitions.model import Tool
from toolcrib.definitions.notices import FALLBACK_FIELD, add_notice
from toolcrib.errors import ToolError
from toolcrib.middleware.cache import ResultCache, build_cache_key
from toolcrib.middleware.deadline import build_deadline
from toolcrib.middleware.function import build_fallback_handler
from toolcrib.middleware.invalidation import watch_writes
from toolcrib.middleware.retry import build_retry
from toolcrib.middleware.runtime import Runtime, compose
from toolcrib.text import format_timestamp


def build_fallback(tool: Tool, runtime: Runtime) -> Middleware:
    def build_handler(hook: Callee) -> CallNext:
        stages = [build_deadline(tool, runtime), build_retry(tool, hook)]
        return compose(stages, build_fallback_handler(tool, runtime, hook))

    alternatives = [(hook, build_handler(hook)) for hook in tool.fallback_hooks]

    async def read_first_source(context: CallContext, call_next: CallNext) -> tuple[Result, Callee | None]:
        sources: list[tuple[Callee | None, CallNext]] = [(None, call_next), *alternatives]
        errors: list[ToolError] = []
        for index, (hook, handler) in enumerate(sources):
            # An equal share of the remaining time, so that a source that hangs cannot use all of it.
            deadline = monotonic() + context.seconds_left / (len(sources) - index)
            try:
                return await handler(replace(context, deadline=deadline)), hook
            except ToolError as error:
                if not _allows_fallback(error):
                    raise
                errors.append(error)
        raise errors[0]

    def label_source(result: Result, hook: Callee | None, context: CallContext) -> Result:
        if hook is None:
            return result
        context.record.served_from = "fallback"
        now = format_timestamp(runtime.clock())
        return _add_notice(
            tool, result, f"the usual source failed, so this comes from {hook.name}, at {now}."
        )

    async def read_with_fallbacks(context: CallContext, call_next: CallNext) -> Result:
        return label_source(*await read_first_source(context, call_next), context)

    last_good = tool.last_good
    if last_good is None:
        return read_with_fallbacks
    cache = runtime.resources.get(ResultCache)
    writes = watch_writes(runtime, tool, last_good)

    async def read_with_last_good(context: CallContext, call_next: CallNext) -> Result:
        await writes.poll_if_due()
        request_key = (last_good, tool, build_cache_key(context, shared=last_good.shared))
        generation, started_at = writes.get_generation(), runtime.clock()
        try:
            result, hook = await read_first_source(context, call_next)
        except ToolError as error:
            current_generation = writes.get_generation()
            key = (request_key, current_generation)
            if not _allows_fallback(error):
                cache.discard(key)  # What is deleted or forbidden must not reappear in an outage.
                raise
            entry = cache.get(key, created_after=runtime.clock() - last_good.max_age_seconds)
            # Another instance may have run a write since the last poll.
            if entry is None or not await writes.poll_now() or writes.get_generation() != current_generation:
                raise
            context.record.served_from = "last_good"
            created_at = format_timestamp(entry.created_at)
            notice = f"no source answered, so this is the last good answer, from {created_at}"
            return _add_notice(tool, entry.result, f"{notice}. It may be out of date.")
        if generation is not None and generation == writes.get_generation():
            cache.put((request_key, generation), result, started_at)
        return label_source(result, hook, context)

    return read_with_last_good


def _allows_fallback(error: ToolError) -> bool:
    """Never after a rejection or NOT_FOUND: another source would only contradict a correct response."""
    return error.is_transient or error.code == "INVALID_TOOL_RESULT"


def _add_notice(tool: Tool, result: Result, notice: str) -> Result:
    text = f"Fallback: {notice}"
    structured_json = add_notice(result.structured_json, tool.returns.schema, FALLBACK_FIELD, text)
    return Result([*result.content, build_text_block(text)], structured_json)
