"""Keep one tool's tasks from blocking another's.

The host stops fetching from a queue while more than `newBatchThreshold` of its messages are being handled.
So each tool also has a queue and a trigger of its own, to which the host applies that limit separately.
"""

from contextlib import suppress

from toolcrib.config.settings import Settings
from toolcrib.middleware.runtime import Runtime
from toolcrib.schema.canonical import compute_digest
from toolcrib.storage import get_queue_name, keys
from toolcrib.storage.store import StoreError

_DIGEST_LENGTH = 12
_MAX_PREFIX_LENGTH = 63 - len("--poison") - _DIGEST_LENGTH


def get_tool_queue_name(settings: Settings, tool_name: str) -> str:
    shared_queue = get_queue_name(settings, "tasks")
    prefix = shared_queue[:_MAX_PREFIX_LENGTH].rstrip("-")
    return f"{prefix}-{compute_digest(shared_queue, tool_name)[:_DIGEST_LENGTH]}"


def list_routed_tools(runtime: Runtime) -> list[str]:
    """The tools that have their own queue. An app's only background tool has no other to block."""
    names = [tool.name for tool in runtime.tools.values() if tool.background]
    return names if len(names) > 1 else []


class TaskRouter:
    """Handles the shared queue: runs one task at a time, and forwards the others to their tools' queues.

    Running that one saves a second wait for the queue's poll when the app is idle.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._running_count = 0

    async def route_message(self, task_id: str, message_id: str) -> None:
        from toolcrib.tasks import worker

        if self._running_count and await self._forward_message(task_id):
            return
        self._running_count += 1
        try:
            await worker.handle_message(self._runtime, task_id, message_id)
        finally:
            self._running_count -= 1

    async def _forward_message(self, task_id: str) -> bool:
        from toolcrib.tasks.repository import Tasks

        runtime = self._runtime
        routed_tools = list_routed_tools(runtime)
        if not (routed_tools and keys.is_id(task_id)):
            return False
        with suppress(StoreError):  # The worker backs off.
            task = await Tasks(runtime.store).get(task_id)
            if task and task.tool in routed_tools:
                await runtime.queues.send(get_tool_queue_name(runtime.settings, task.tool), task_id)
                return True
        return False
