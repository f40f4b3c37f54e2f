"""The progress of a background task."""

import asyncio
import logging
import math
from typing import Any

from toolcrib.context import CallContext
from toolcrib.injection import ServerValue
from toolcrib.middleware.runtime import Runtime
from toolcrib.screening import redact
from toolcrib.storage.store import StoreError
from toolcrib.text import replace_surrogates

log = logging.getLogger("toolcrib")

SAVE_INTERVAL_SECONDS = 1
MAX_MESSAGE_CHARACTERS = 200


class Progress(ServerValue):
    """Declare a parameter of this type to report the progress of a background tool to `get_task`."""

    def __init__(self, runtime: Runtime, context: CallContext) -> None:
        self._runtime = runtime
        self._task_id = context.record.task_id
        self._loop = asyncio.get_running_loop()
        self._latest: tuple[float, float | None, str] | None = None
        self._is_saving = False

    def report(self, done: float, total: float | None = None, message: str = "") -> None:
        """Record the progress. It never waits, works from any thread, and outside a task does nothing.

        Args:
            done: The units of work that are finished.
            total: All the units of work, if known.
            message: A short description of the current step.
        """
        if not (math.isfinite(done) and math.isfinite(total or 0)):
            raise ValueError("Progress is counted in finite numbers.")
        self._latest = (float(done), None if total is None else float(total), str(message))
        if self._task_id and not self._is_saving:
            self._is_saving = True
            self._loop.call_soon_threadsafe(self._save_if_newer, None)

    def _save_if_newer(self, saved: object) -> None:
        # Cleared first, so that a report from another thread is either seen here or schedules a save.
        self._is_saving = False
        if self._latest is not saved:
            self._is_saving = True
            self._runtime.background_tasks.spawn(self._save())

    async def _save(self) -> None:
        from toolcrib.tasks.repository import Tasks  # Not at start-up, where suites import this module.

        assert self._task_id is not None
        assert self._latest is not None
        done, total, message = latest = self._latest
        message = replace_surrogates(redact(message)[:MAX_MESSAGE_CHARACTERS])
        progress: dict[str, Any] = {"done": done, "total": total, "message": message}
        try:
            await Tasks(self._runtime.store).set_progress(self._task_id, progress, self._runtime.clock())
        except StoreError as error:
            log.warning("The progress of task %s could not be saved: %s", self._task_id, error)
        self._loop.call_later(SAVE_INTERVAL_SECONDS, self._save_if_newer, latest)
