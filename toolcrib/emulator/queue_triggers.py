"""Runs queue triggers, on the app's SQLite file or on Azure queues."""

import asyncio
import logging
from base64 import b64decode
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

from azure.functions.meta import Datum

from toolcrib.config.settings import Settings
from toolcrib.emulator.errors import FunctionError
from toolcrib.emulator.function import Function
from toolcrib.storage import open_queues
from toolcrib.storage.queues import Message, Queues, is_default_connection, validate_queue_name
from toolcrib.storage.store import StoreError

logger = logging.getLogger("toolcrib.host")

VISIBILITY_TIMEOUT_SECONDS = 30
"""Renewed while a function runs, so this is also the redelivery delay after a crash."""
_INITIAL_DELAY_SECONDS = 1
"""Loading a queue's client any sooner would delay the server's first responses."""
_MIN_POLL_SECONDS = 0.1
_POISON_SUFFIX = "-poison"


class QueueListener:
    """Invokes `function` for each message of one queue. Raises ValueError for an invalid `queue_name`."""

    def __init__(
        self, function: Function, queue_name: str, settings: Settings, app_queues: Queues | None
    ) -> None:
        validate_queue_name(queue_name)
        self._function = function
        self._queue_name = queue_name
        connection = function.trigger.get("connection") or ""
        # Sharing the app's object lets a message that the app sends end the poll delay.
        self._app_queues = app_queues if is_default_connection(connection) else None
        self._queues = self._app_queues or open_queues(settings, connection)
        self._config = settings.host.queues
        # As in Azure, a poison queue has no poison queue: its messages are retried until they expire.
        self._has_poison_queue = (
            not queue_name.endswith(_POISON_SUFFIX) and len(queue_name + _POISON_SUFFIX) <= 63
        )
        self._wake_event = asyncio.Event()
        self._running_tasks: set[asyncio.Task[None]] = set()
        self._is_unreachable = False

    async def run(self, stop_event: asyncio.Event) -> None:
        wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._wake_event.set)
        stop_task = asyncio.create_task(stop_event.wait())
        stop_task.add_done_callback(lambda _: self._wake_event.set())
        try:
            with self._queues.subscribe(self._queue_name, wake):
                await self._sleep(_INITIAL_DELAY_SECONDS)
                await self._poll(stop_event)
        finally:
            stop_task.cancel()

    async def _poll(self, stop_event: asyncio.Event) -> None:
        delay = _MIN_POLL_SECONDS
        while not stop_event.is_set():
            if len(self._running_tasks) <= self._config.new_batch_threshold and await self._start_batch():
                delay = _MIN_POLL_SECONDS
                continue
            await self._sleep(delay)
            delay = max(min(delay * 2, self._config.max_polling_interval_seconds), _MIN_POLL_SECONDS)
        if self._running_tasks:
            await asyncio.wait(self._running_tasks)
        if self._app_queues is None:
            await self._queues.close()

    async def _sleep(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake_event.wait(), seconds)
        self._wake_event.clear()

    async def _start_batch(self) -> bool:
        try:
            messages = await self._queues.receive(
                self._queue_name, self._config.batch_size, visibility_timeout=VISIBILITY_TIMEOUT_SECONDS
            )
        except StoreError as error:
            if not self._is_unreachable:
                logger.warning("Queue %s cannot be read, and will be retried: %s", self._queue_name, error)
            self._is_unreachable = True
            return False
        self._is_unreachable = False
        for message in messages:
            task = asyncio.create_task(self._handle_message(message))
            self._running_tasks.add(task)
            task.add_done_callback(self._on_task_done)
        return bool(messages)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._running_tasks.discard(task)
        self._wake_event.set()

    async def _handle_message(self, message: Message) -> None:
        try:
            await self._deliver_message(message)
        except StoreError as error:
            logger.warning(
                "Message %s of queue %s will be delivered again: %s", message.id, self._queue_name, error
            )

    async def _deliver_message(self, message: Message) -> None:
        try:
            if self._config.message_encoding == "base64":
                body = b64decode(message.text, validate=True)
            else:
                body = message.text.encode()
        except ValueError:
            await self._remove_poison_message(message, "is not Base64 (see messageEncoding in host.json)")
            return
        remaining_attempts = 1
        if self._has_poison_queue:
            remaining_attempts = self._config.max_dequeue_count - message.dequeue_count
        if remaining_attempts >= 0:  # Otherwise the process crashed during the last attempt.
            invocation = asyncio.create_task(self._invoke_function(message, body))
            renewed = await self._renew_visibility(invocation, message)
            succeeded = await invocation
            if renewed is None:
                return
            message = renewed
            if succeeded:
                await self._queues.delete(self._queue_name, message)
                return
        if remaining_attempts > 0:
            delay = VISIBILITY_TIMEOUT_SECONDS
            if self._has_poison_queue:
                delay = round(self._config.visibility_timeout_seconds)
            await self._queues.set_visibility_timeout(self._queue_name, message, delay)
        else:
            await self._remove_poison_message(message, f"has failed {self._config.max_dequeue_count} times")

    async def _invoke_function(self, message: Message, body: bytes) -> bool:
        metadata = {
            "Id": message.id,
            "PopReceipt": message.receipt,
            "InsertionTime": _format_iso_time(message.inserted_at),
            "ExpirationTime": _format_iso_time(message.expires_at),
            "NextVisibleTime": _format_iso_time(datetime.now(UTC).timestamp() + VISIBILITY_TIMEOUT_SECONDS),
        }
        data = {name: Datum(value, "string") for name, value in metadata.items()}
        data["DequeueCount"] = Datum(str(message.dequeue_count), "json")
        try:
            await self._function.invoke(Datum(body, "bytes"), data)
        except FunctionError:
            return False
        return True

    async def _renew_visibility(self, invocation: asyncio.Task[bool], message: Message) -> Message | None:
        """Return the message with its latest receipt, or None if another host has dequeued it."""
        renewed: Message | None = message
        while renewed and not (await asyncio.wait([invocation], timeout=VISIBILITY_TIMEOUT_SECONDS / 3))[0]:
            with suppress(StoreError):  # The next renewal still precedes the timeout.
                renewed = await self._queues.set_visibility_timeout(
                    self._queue_name, renewed, VISIBILITY_TIMEOUT_SECONDS
                )
        return renewed

    async def _remove_poison_message(self, message: Message, reason: str) -> None:
        action = f"moves to {self._queue_name}{_POISON_SUFFIX}" if self._has_poison_queue else "is dropped"
        logger.warning(
            "Poison message %s of queue %s %s, and %s.", message.id, self._queue_name, reason, action
        )
        if self._has_poison_queue:
            await self._queues.put(self._queue_name + _POISON_SUFFIX, message.text)
        await self._queues.delete(self._queue_name, message)


def _format_iso_time(unix_time: float) -> str:
    return datetime.fromtimestamp(unix_time, UTC).isoformat(timespec="seconds")
