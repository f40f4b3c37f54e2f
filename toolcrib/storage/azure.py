"""The store and the queues in an Azure storage account."""

import asyncio
import logging
import re
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from email.utils import parsedate_to_datetime
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

from toolcrib.concurrency import SingleFlight
from toolcrib.config.extras import format_install_hint
from toolcrib.config.settings import Settings
from toolcrib.storage import rows
from toolcrib.storage.queues import DEFAULT_CONNECTION, MESSAGE_TTL_SECONDS, Message, Queues
from toolcrib.storage.store import (
    ANY_VERSION,
    MAX_CHANGES,
    Change,
    ConflictError,
    Delete,
    Row,
    StoreError,
    get_table_name,
)

REQUEST_TIMEOUT_SECONDS = 10.0
MAX_PROPERTY_BYTES = 64 * 1024
MAX_PAGE_SIZE = 1000
MAX_CONCURRENT_READS = 16

type Service = Literal["table", "queue"]

_CLIENT_CLASSES = {
    "table": ("azure.data.tables.aio", "TableClient"),
    "queue": ("azure.storage.queue.aio", "QueueClient"),
}
_SECRET = re.compile(r"\b(sig|AccountKey|SharedAccessSignature)=[^\s&;'\"]+", re.IGNORECASE)
_CONFLICT_CODES = {
    "EntityAlreadyExists",
    "TableAlreadyExists",
    "UpdateConditionNotSatisfied",
    "ConditionNotMet",
    "ResourceNotFound",
    "EntityNotFound",
}
_QUEUE_NOT_FOUND_CODES = {"QueueNotFound", "MessageNotFound", "PopReceiptMismatch"}

# Both SDKs import azure.core, in different orders. Two threads that do so at once can each hold a module
# lock that the other needs, and Python then fails one of the imports with a RuntimeError. This lock is
# process-wide because the module locks are.
_import_lock = threading.Lock()
_IMPORT_RETRY_DELAYS = (0.1, 0.5)

_request_log = logging.getLogger("toolcrib.storage")


class _NotFoundError(StoreError):
    """The table, the queue or the message receipt does not exist. Nothing was changed."""


@dataclass(frozen=True, kw_only=True)
class Account:
    """One service of a storage account, accessed with a connection string or the app's identity."""

    service: Service
    setting: str = DEFAULT_CONNECTION
    connection_string: str = field(default="", repr=False)
    endpoint: str = ""
    client_id: str | None = None

    @classmethod
    def from_environment(
        cls, environment: Mapping[str, str], service: Service, setting: str = DEFAULT_CONNECTION
    ) -> Account:
        """Read `setting`. As in the Functions host, a connection string has precedence. Raises StoreError."""
        variables = {name.lower().replace(":", "__"): value.strip() for name, value in environment.items()}

        def get_value(suffix: str) -> str:
            return variables.get(f"{setting}{suffix}".lower(), "")

        if connection_string := get_value("").strip(";"):
            return cls(service=service, setting=setting, connection_string=connection_string)
        endpoint, name = get_value(f"__{service}ServiceUri"), get_value("__accountName")
        if not (endpoint or name):
            raise StoreError(
                f"There is no storage account. Set {setting} to a connection string or, to use the "
                f"app's identity, set {setting}__accountName or {setting}__{service}ServiceUri."
            )
        if not endpoint and not re.fullmatch(r"[A-Za-z0-9]{3,24}", name):
            raise StoreError(f"{setting}__accountName must be 3 to 24 letters and digits.")
        if endpoint and not re.fullmatch(r"https://[^?\s]+", endpoint, re.IGNORECASE):
            raise StoreError(f"{setting}__{service}ServiceUri must be an https URL with no query.")
        if get_value("__credential").lower() not in ("", "managedidentity"):
            raise StoreError(f"{setting}__credential must be managedidentity, or not be set.")
        return cls(
            service=service,
            setting=setting,
            endpoint=endpoint or f"https://{name.lower()}.{service}.core.windows.net",
            client_id=get_value("__clientId") or None,
        )

    def create_client(self, name: str) -> Any:
        """Return the async client of a table or queue. This imports the SDK, so call it in a thread."""
        # The SDKs log each request and response at INFO, which is the Functions host's default level.
        _request_log.setLevel(_request_log.level or logging.WARNING)
        module_name, class_name = _CLIENT_CLASSES[self.service]
        options = {
            # A write that is sent twice can be reported as a conflict with itself.
            "retry_total": 0,
            "permit_redirects": False,
            "connection_timeout": REQUEST_TIMEOUT_SECONDS,
            "read_timeout": REQUEST_TIMEOUT_SECONDS,
            "logger": _request_log,
        }
        try:
            with _import_lock:  # The constructors import modules too.
                client_class = getattr(_import_sdk(module_name), class_name)
                if self.connection_string:
                    return client_class.from_connection_string(self.connection_string, name, **options)
                from toolcrib.http.credentials import build_azure_credential

                credential = build_azure_credential(self.client_id)
                return client_class(self.endpoint, name, credential=credential, **options)
        except ImportError as error:
            raise StoreError(
                f"{error.name} is missing. State in Azure needs {format_install_hint('azure')}"
            ) from None
        except ValueError:
            raise StoreError(
                f"{self.setting} does not describe a storage account. A connection string holds AccountName "
                "and AccountKey, or an endpoint and SharedAccessSignature, or is UseDevelopmentStorage=true."
            ) from None


def _import_sdk(module_name: str) -> ModuleType:
    """Retry after a deadlock with a thread outside `_import_lock`, such as a tool that imports an SDK."""
    for delay_seconds in _IMPORT_RETRY_DELAYS:
        try:
            return import_module(module_name)
        except RuntimeError:  # importlib's exception for a deadlock is a private subclass.
            time.sleep(delay_seconds)  # The other thread must get the released module locks first.
    return import_module(module_name)


class ClientCache:
    """SDK clients by name and event loop, since a connection belongs to the loop that opened it."""

    def __init__(self, create_client: Callable[[str], Any]) -> None:
        self._create_client = create_client
        self._clients: dict[tuple[asyncio.AbstractEventLoop, str], Any] = {}
        self._creations: SingleFlight[str, Any] = SingleFlight()

    async def get(self, name: str) -> Any:
        key = (asyncio.get_running_loop(), name)
        if key in self._clients:
            return self._clients[key]

        async def create_client() -> Any:
            client = self._clients[key] = await asyncio.to_thread(self._create_client, name)
            return client

        return await self._creations.run(name, create_client)

    async def close(self) -> None:
        """Close the clients of the running event loop."""
        for key in [key for key in self._clients if key[0] is asyncio.get_running_loop()]:
            await self._clients.pop(key).close()


def open_store(settings: Settings) -> TableStore:
    return TableStore(settings.environment)


class TableStore:
    """A store in one Azure table. A row is an entity, its version is the ETag, and a commit is a transaction.

    The first commit creates the table. Until then, reads find no rows.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self.table = get_table_name(environment)
        self._service_time: datetime | None = None
        self._clients = ClientCache(self._create_client)

    async def read(self, partition: str, keys: Sequence[str]) -> dict[str, Row]:
        rows.validate_keys(partition, *keys)
        client = await self._clients.get(self.table)
        found_rows: dict[str, Row] = {}
        pending_keys = list(dict.fromkeys(keys))

        # Concurrent point reads, because Azure scans the whole partition for an `or` of row keys.
        async def read_pending_keys() -> None:
            while pending_keys:
                key = pending_keys.pop()
                with suppress(ConflictError, _NotFoundError):
                    request = client.get_entity(partition, key, raw_response_hook=self._record_service_time)
                    found_rows[key] = self._decode_entity(await self._await_response(request))

        try:
            await asyncio.gather(*[read_pending_keys() for _ in pending_keys[:MAX_CONCURRENT_READS]])
        finally:
            pending_keys.clear()  # After a failure, the other readers stop too.
        return found_rows

    async def scan(self, partition: str, prefix: str, *, after: str = "", limit: int = 1000) -> list[Row]:
        rows.validate_scan(partition, prefix, after, limit)
        # Validated keys contain no quotes, so they need no escaping in a filter.
        start = f"gt '{after}'" if after and after >= prefix else f"ge '{prefix}'"
        query = f"PartitionKey eq '{partition}' and RowKey {start} and RowKey lt '{prefix}{rows.PREFIX_END}'"
        found_rows: list[Row] = []
        async with aclosing(self._iter_pages(query, results_per_page=min(limit, MAX_PAGE_SIZE))) as pages:
            async for page in pages:
                found_rows += map(self._decode_entity, page[: limit - len(found_rows)])
                if len(found_rows) == limit:
                    break
        return found_rows

    async def commit(self, partition: str, changes: Sequence[Change]) -> dict[str, str]:
        encoded = rows.encode_changes(partition, changes)
        if not changes:
            return {}
        client = await self._clients.get(self.table)
        # A transaction even for one change: it is a POST, which the HTTP client never sends twice.
        operations = [_build_operation(partition, change, encoded) for change in changes]
        try:
            results = await self._await_response(client.submit_transaction(operations))
        except _NotFoundError:
            with suppress(ConflictError):  # Another instance created it.
                await self._await_response(client.create_table())
            results = await self._await_response(client.submit_transaction(operations))
        versions = {change.key: result.get("etag") for change, result in zip(changes, results, strict=False)}
        if not all(map(versions.get, encoded)):
            raise StoreError(f"Azure table {self.table} did not confirm every change.")
        return {key: versions[key] for key in encoded}

    async def purge(self, partition: str, now: float) -> int:
        rows.validate_keys(partition)
        query = f"PartitionKey eq '{partition}' and expires le {float(now)!r}"
        deleted_count = 0
        async for page in self._iter_pages(query, select=["RowKey"]):
            expired = [Delete(entity["RowKey"], entity.metadata["etag"]) for entity in page]
            for start in range(0, len(expired), MAX_CHANGES):
                deleted_count += await self._delete_unchanged(partition, expired[start : start + MAX_CHANGES])
        return deleted_count

    async def close(self) -> None:
        await self._clients.close()

    async def _delete_unchanged(self, partition: str, deletes: list[Delete]) -> int:
        try:
            await self.commit(partition, deletes)
        except ConflictError:
            if len(deletes) == 1:
                return 0
            middle = len(deletes) // 2
            halves = [deletes[:middle], deletes[middle:]]
            return sum([await self._delete_unchanged(partition, half) for half in halves])
        return len(deletes)

    async def _iter_pages(self, query: str, **options: Any) -> AsyncGenerator[list[Any]]:
        """Yield each page of entities. An empty page need not be the last."""
        client = await self._clients.get(self.table)
        pages = client.query_entities(query, raw_response_hook=self._record_service_time, **options).by_page()
        with suppress(_NotFoundError):
            while (page := await self._await_response(anext(pages, None))) is not None:
                yield [entity async for entity in page]

    def _record_service_time(self, response: Any) -> None:
        with suppress(KeyError, ValueError):
            self._service_time = parsedate_to_datetime(response.http_response.headers["Date"])

    def _decode_entity(self, entity: Any) -> Row:
        age, written_at = None, entity.metadata.get("timestamp")
        if written_at and self._service_time:
            # The Date header is rounded down to a second, so this is never too high.
            age = max((self._service_time - written_at).total_seconds(), 0)
        return rows.decode_row(
            entity["RowKey"],
            entity.get("format"),
            _join_properties(entity, "data"),
            _join_properties(entity, "extensions"),
            entity.metadata["etag"],
            entity.get("expires"),
            age,
        )

    async def _await_response[T](self, request: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                return await request
        except Exception as error:  # The SDK does not wrap transport and parser errors.
            code = _get_error_code(error)
            if code == "TableNotFound":
                raise _NotFoundError(f"Azure table {self.table} does not exist.") from None
            if code in _CONFLICT_CODES:
                raise ConflictError(f"A row has changed ({code}).") from None
            raise _to_store_error(error, f"Azure table {self.table}") from None

    def _create_client(self, table: str) -> Any:
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]{2,62}", table):
            raise StoreError("TOOLCRIB_TABLE must be 3 to 63 letters and digits, starting with a letter.")
        return Account.from_environment(self._environment, "table").create_client(table)


def _build_operation(
    partition: str, change: Change, encoded: Mapping[str, rows.EncodedRow]
) -> tuple[Any, ...]:
    from azure.core import MatchConditions

    entity: dict[str, Any] = {"PartitionKey": partition, "RowKey": change.key}
    condition = {"etag": change.version, "match_condition": MatchConditions.IfNotModified}
    if isinstance(change, Delete):
        return "delete", entity, {} if change.version == ANY_VERSION else condition
    entity["format"] = change.format_version
    if change.expires is not None:
        entity["expires"] = float(change.expires)
    # Bytes, because text is stored as UTF-16 and a full row would pass the limit of 1 MiB.
    row = encoded[change.key]
    for prefix, content in (("data", row.data), ("extensions", row.extensions)):
        for index, start in enumerate(range(0, len(content), MAX_PROPERTY_BYTES)):
            entity[f"{prefix}{index:02}"] = content[start : start + MAX_PROPERTY_BYTES]
    if change.version is None:
        return "create", entity
    if change.version == ANY_VERSION:
        return "upsert", entity, {"mode": "replace"}
    return "update", entity, {"mode": "replace", **condition}


def _join_properties(entity: Any, prefix: str) -> bytes:
    names = sorted(name for name in entity if name.startswith(prefix))
    return b"".join(entity[name] for name in names if type(entity[name]) is bytes)


class AzureQueues(Queues):
    """The queues of the storage account that the setting named `setting` identifies."""

    def __init__(self, environment: Mapping[str, str], setting: str = DEFAULT_CONNECTION) -> None:
        super().__init__()
        self._environment = environment
        self._setting = setting
        self._clients = ClientCache(self._create_client)

    async def put(self, queue: str, text: str, *, delay: int = 0, ttl: int = MESSAGE_TTL_SECONDS) -> None:
        client = await self._clients.get(queue)
        options = {"visibility_timeout": delay, "time_to_live": ttl}
        try:
            await _await_queue_response(queue, client.send_message(text, **options))
        except _NotFoundError:
            await _await_queue_response(queue, _create_queue(client))
            await _await_queue_response(queue, client.send_message(text, **options))

    async def receive(self, queue: str, count: int, *, visibility_timeout: int) -> list[Message]:
        client = await self._clients.get(queue)
        pages = client.receive_messages(
            messages_per_page=count, visibility_timeout=visibility_timeout
        ).by_page()
        with suppress(_NotFoundError):
            if page := await _await_queue_response(queue, anext(pages, None)):
                return [_convert_message(sdk_message) async for sdk_message in page]
        return []

    async def set_visibility_timeout(self, queue: str, message: Message, seconds: int) -> Message | None:
        client = await self._clients.get(queue)
        with suppress(_NotFoundError):
            request = client.update_message(message.id, message.receipt, visibility_timeout=seconds)
            updated = await _await_queue_response(queue, request)
            return replace(message, receipt=updated.pop_receipt)
        return None

    async def delete(self, queue: str, message: Message) -> None:
        client = await self._clients.get(queue)
        with suppress(_NotFoundError):
            await _await_queue_response(queue, client.delete_message(message.id, message.receipt))

    async def close(self) -> None:
        await self._clients.close()

    def _create_client(self, queue: str) -> Any:
        return Account.from_environment(self._environment, "queue", self._setting).create_client(queue)


async def _await_queue_response[T](queue: str, request: Awaitable[T]) -> T:
    try:
        async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
            return await request
    except Exception as error:  # The SDK does not wrap transport and parser errors.
        if (code := _get_error_code(error)) in _QUEUE_NOT_FOUND_CODES:
            raise _NotFoundError(f"Azure queue {queue} returned {code}.") from None
        raise _to_store_error(error, f"Azure queue {queue}") from None


async def _create_queue(client: Any) -> None:
    from azure.core.exceptions import ResourceExistsError

    with suppress(ResourceExistsError):  # Another instance created it.
        await client.create_queue()


def _convert_message(sdk_message: Any) -> Message:
    return Message(
        id=sdk_message.id,
        text=sdk_message.content or "",
        receipt=sdk_message.pop_receipt,
        dequeue_count=sdk_message.dequeue_count,
        inserted_at=sdk_message.inserted_on.timestamp(),
        expires_at=sdk_message.expires_on.timestamp(),
    )


def _get_error_code(error: BaseException) -> str:
    """Return Azure Storage's error code, such as TableNotFound, or "" if the failure has none."""
    code = getattr(error, "error_code", None) or ""
    return str(getattr(code, "value", code))


def _to_store_error(error: BaseException, resource: str) -> StoreError:
    """Convert an SDK exception without its secrets. Raise it `from None`: `error` may have a signed URL."""
    if isinstance(error, TimeoutError):
        return StoreError(f"{resource} did not respond within {REQUEST_TIMEOUT_SECONDS:g} s.")
    if status := getattr(error, "status_code", None):
        # The body is omitted, because it quotes a rejected signature.
        message = f"{resource} returned {status} {_get_error_code(error)}".rstrip() + "."
        if status == 403:
            message += f" Check {DEFAULT_CONNECTION}, the identity's data role and the firewall."
        return StoreError(message)
    return StoreError(_SECRET.sub(r"\1=...", f"{resource} failed: {type(error).__name__}: {error}"))
