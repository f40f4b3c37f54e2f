"""The queue interface, and its implementation on any `Store`.

It offers the guarantees of Azure Storage queues: at-least-once delivery, in no defined order.
"""

import re
import secrets
import time
from abc import ABC, abstractmethod
from base64 import b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from toolcrib.storage.codec import Codec, StoredRecord
from toolcrib.storage.store import ANY_VERSION, Change, ConflictError, Delete, Put, Store

DEFAULT_CONNECTION = "AzureWebJobsStorage"
"""The setting that identifies the app's own storage account."""
MAX_MESSAGE_BYTES = 48 * 1024
"""In Base64, this is Azure's limit of 64 KiB."""
MAX_BATCH_SIZE = 32
MESSAGE_TTL_SECONDS = 7 * 86400


@dataclass(frozen=True, kw_only=True)
class Message(StoredRecord):
    id: str
    text: str
    """As stored in the queue: Base64, if it was added by `send`."""
    receipt: str
    dequeue_count: int
    inserted_at: float
    expires_at: float


_CODEC = Codec(
    Message,
    fields={
        "id": "id",
        "text": "text",
        "dequeue_count": "dequeue_count",
        "inserted_at": "inserted_at",
        "expires_at": "expires_at",
    },
)


class Queues(ABC):
    """A set of named queues. Durations are in seconds. A failure raises StoreError, and is not retried."""

    def __init__(self) -> None:
        self._subscribers: defaultdict[str, set[Callable[[], object]]] = defaultdict(set)

    @contextmanager
    def subscribe(self, queue: str, callback: Callable[[], object]) -> Iterator[None]:
        """Call `callback`, from any thread, after each `send` to `queue`, so that it can poll at once."""
        self._subscribers[queue].add(callback)
        try:
            yield
        finally:
            self._subscribers[queue].discard(callback)

    async def send(self, queue: str, body: str, *, delay: int = 0, ttl: int = MESSAGE_TTL_SECONDS) -> None:
        """Add a message in Base64, which queue triggers expect. It becomes visible after `delay`."""
        validate_queue_name(queue)
        encoded = body.encode()
        if len(encoded) > MAX_MESSAGE_BYTES:
            raise ValueError(f"The message has {len(encoded):,} bytes; the limit is {MAX_MESSAGE_BYTES:,}.")
        await self.put(queue, b64encode(encoded).decode(), delay=delay, ttl=ttl)
        for callback in list(self._subscribers[queue]):
            callback()

    @abstractmethod
    async def put(self, queue: str, text: str, *, delay: int = 0, ttl: int = MESSAGE_TTL_SECONDS) -> None:
        """Add a message without encoding it. Create the queue if it does not exist."""

    @abstractmethod
    async def receive(self, queue: str, count: int, *, visibility_timeout: int) -> list[Message]:
        """Return up to `count` messages, and hide them from other receivers. Never create the queue."""

    @abstractmethod
    async def set_visibility_timeout(self, queue: str, message: Message, seconds: int) -> Message | None:
        """Return `message` with a new receipt, or None if its receipt was stale."""

    @abstractmethod
    async def delete(self, queue: str, message: Message) -> None:
        """Delete `message`, unless its receipt is stale."""

    @abstractmethod
    async def close(self) -> None: ...


class StoreQueue(Queues):
    """Queues in a `Store`, one partition each.

    A message's row key starts with the time at which it becomes visible, so a scan returns visible messages
    first. The key is also the receipt: it changes with every visibility timeout.

    Args:
        store: Holds the messages.
        owns_store: Whether `close` closes `store`.
    """

    def __init__(self, store: Store, *, owns_store: bool = False) -> None:
        super().__init__()
        self._store = store
        self._owns_store = owns_store

    async def put(self, queue: str, text: str, *, delay: int = 0, ttl: int = MESSAGE_TTL_SECONDS) -> None:
        now = time.time()
        message = Message(
            id=secrets.token_hex(16),
            text=text,
            receipt="",
            dequeue_count=0,
            inserted_at=now,
            expires_at=now + ttl,
        )
        await self._store.commit(_get_partition(queue), [_build_put(_schedule_message(message, delay))])
        # Also on `put`, so that a queue without a receiver stays bounded.
        await self._store.purge(_get_partition(queue), now)

    async def receive(self, queue: str, count: int, *, visibility_timeout: int) -> list[Message]:
        while True:
            rows = await self._store.scan(_get_partition(queue), "", limit=count)
            now = time.time()
            visible_rows = [row for row in rows if row.key.partition("-")[0] <= _format_sortable_time(now)]
            if not visible_rows:
                return []
            messages = [_CODEC.decode(row, receipt=row.key) for row in visible_rows]
            if any(message.expires_at <= now for message in messages):
                await self._store.purge(_get_partition(queue), now)
                continue
            dequeued = [replace(message, dequeue_count=message.dequeue_count + 1) for message in messages]
            received = [_schedule_message(message, visibility_timeout) for message in dequeued]
            deletes = [Delete(row.key, row.version) for row in visible_rows]
            if await self._try_commit(queue, [*deletes, *map(_build_put, received)]):
                return received

    async def set_visibility_timeout(self, queue: str, message: Message, seconds: int) -> Message | None:
        updated = _schedule_message(message, seconds)
        if await self._try_commit(queue, [Delete(message.receipt, ANY_VERSION), _build_put(updated)]):
            return updated
        return None

    async def delete(self, queue: str, message: Message) -> None:
        await self._try_commit(queue, [Delete(message.receipt, ANY_VERSION)])

    async def close(self) -> None:
        if self._owns_store:
            await self._store.close()

    async def _try_commit(self, queue: str, changes: list[Change]) -> bool:
        try:
            await self._store.commit(_get_partition(queue), changes)
        except ConflictError:
            return False
        return True


def is_default_connection(connection: str) -> bool:
    return connection.lower() in ("", DEFAULT_CONNECTION.lower())


def validate_queue_name(queue: str) -> None:
    if not (3 <= len(queue) <= 63 and re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", queue)):
        raise ValueError(
            f"{queue!r} is not a valid queue name: use 3 to 63 letters, digits and single hyphens"
        )


def _schedule_message(message: Message, delay_seconds: int) -> Message:
    """Return `message` with the receipt, and so the row key, that makes it visible after `delay_seconds`."""
    visible_at = _format_sortable_time(time.time() + delay_seconds)
    return replace(message, receipt=f"{visible_at}-{secrets.token_hex(8)}")


def _build_put(message: Message) -> Put:
    return _CODEC.encode(message, message.receipt, None, message.expires_at)


def _format_sortable_time(unix_time: float) -> str:
    return f"{unix_time:019.6f}"


def _get_partition(queue: str) -> str:
    return f"queue-{queue}"
