"""The store in one SQLite file, which several processes on one machine may share."""

import asyncio
import os
import secrets
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from toolcrib.config.settings import Settings
from toolcrib.storage import rows
from toolcrib.storage.store import ANY_VERSION, Change, ConflictError, Put, Row, StoreError

BUSY_TIMEOUT_SECONDS = 10.0
"""How long an operation waits for the worker thread and for other processes' write locks."""
PURGE_BATCH_SIZE = 500
MAX_KEYS_ON_LOOP = 16
_MAX_KEYS_PER_QUERY = 500

# Release 0.1.0 inserts rows by position, so `rows` can gain no column. The triggers also run for its writes.
_SCHEMA = """
CREATE TABLE IF NOT EXISTS rows (
    part TEXT NOT NULL, key TEXT NOT NULL, format INTEGER NOT NULL, version TEXT NOT NULL,
    expires REAL, data TEXT NOT NULL, PRIMARY KEY (part, key)
);
CREATE INDEX IF NOT EXISTS rows_by_expiry ON rows (part, expires) WHERE expires IS NOT NULL;
CREATE TABLE IF NOT EXISTS extensions (
    part TEXT NOT NULL, key TEXT NOT NULL, extensions TEXT NOT NULL,
    written_at REAL NOT NULL DEFAULT (julianday('now')), PRIMARY KEY (part, key)
) WITHOUT ROWID;
CREATE TRIGGER IF NOT EXISTS row_replaced AFTER INSERT ON rows
    BEGIN DELETE FROM extensions WHERE part = new.part AND key = new.key; END;
CREATE TRIGGER IF NOT EXISTS row_deleted AFTER DELETE ON rows
    BEGIN DELETE FROM extensions WHERE part = old.part AND key = old.key; END;
"""
_SELECT = (
    "SELECT key, format, data, extensions, version, expires, (julianday('now') - written_at) * 86400 "
    "FROM rows LEFT JOIN extensions USING (part, key) WHERE part = ? AND "
)


def open_store(settings: Settings) -> SqliteStore:
    return SqliteStore(Path(settings.state))


class SqliteStore:
    """Blocking operations run on one worker thread.

    Small point reads run on the event loop, because in WAL mode they never wait for a writer.
    """

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="toolcrib-state")
        self._writer: sqlite3.Connection | None = None
        self._reader: sqlite3.Connection | None = None
        self._reader_lock = threading.Lock()

    async def read(self, partition: str, keys: Sequence[str]) -> dict[str, Row]:
        rows.validate_keys(partition, *keys)
        if self._is_file_missing():
            return {}
        if len(keys) <= MAX_KEYS_ON_LOOP:
            # On an error, such as SQLITE_BUSY, the worker thread retries the read or reports the cause.
            with self._reader_lock, suppress(sqlite3.Error):
                if self._reader is not None:
                    return _read_rows(self._reader, partition, keys)
        return await self._run_in_thread(lambda db: _read_rows(db, partition, keys))

    async def scan(self, partition: str, prefix: str, *, after: str = "", limit: int = 1000) -> list[Row]:
        rows.validate_scan(partition, prefix, after, limit)
        if self._is_file_missing():
            return []
        # One lower bound, because the index can seek to only one.
        operator = ">" if after >= prefix else ">="
        query = _SELECT + f"key {operator} ? AND key < ? ORDER BY key LIMIT ?"
        values = (partition, max(prefix, after), prefix + rows.PREFIX_END, limit)
        return await self._run_in_thread(
            lambda db: [rows.decode_row(*columns) for columns in db.execute(query, values).fetchall()]
        )

    async def commit(self, partition: str, changes: Sequence[Change]) -> dict[str, str]:
        encoded = rows.encode_changes(partition, changes)
        if not changes:
            return {}
        return await self._run_in_thread(lambda db: _commit_changes(db, partition, changes, encoded))

    async def purge(self, partition: str, now: float) -> int:
        rows.validate_keys(partition)
        query = (
            "DELETE FROM rows WHERE rowid IN (SELECT rowid FROM rows WHERE part = ? AND expires <= ? LIMIT ?)"
        )
        total_count = 0
        while True:  # In batches, so that other operations can run between them.
            deleted_count = await self._run_in_thread(
                lambda db: db.execute(query, (partition, now, PURGE_BATCH_SIZE)).rowcount
            )
            total_count += deleted_count
            if deleted_count < PURGE_BATCH_SIZE:
                return total_count

    async def close(self) -> None:
        if self._writer is not None:
            try:
                future = self._executor.submit(self._disconnect)
            except RuntimeError:  # The interpreter is exiting, and has ended the thread.
                return
            await asyncio.wrap_future(future)

    def _is_file_missing(self) -> bool:
        """Reads check this, so that a read-only app creates no file and can run in a read-only directory."""
        if self._reader is not None:
            return False
        try:
            self.path.stat()
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    async def _run_in_thread[T](self, operation: Callable[[sqlite3.Connection], T]) -> T:
        deadline = time.monotonic() + BUSY_TIMEOUT_SECONDS
        return await asyncio.wrap_future(self._executor.submit(self._retry_while_busy, operation, deadline))

    def _retry_while_busy[T](self, operation: Callable[[sqlite3.Connection], T], deadline: float) -> T:
        # Not SQLite's busy timeout, which does not cover the switch to WAL and sleeps for up to 100 ms.
        while time.monotonic() < deadline:
            try:
                return operation(self._writer or self._connect())
            except (sqlite3.Error, OSError) as error:
                if not getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY"):
                    raise StoreError(f"Cannot use the state file {self.path}: {error}") from error
            time.sleep(0.001)
        raise StoreError(f"The state file {self.path} stayed locked or busy for {BUSY_TIMEOUT_SECONDS:g} s.")

    def _connect(self) -> sqlite3.Connection:
        _create_private_file(self.path)
        writer = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            writer.execute("PRAGMA journal_mode = WAL")
            # A claim lost in a power failure would let its write run again. macOS needs fullfsync.
            writer.execute("PRAGMA synchronous = FULL")
            writer.execute("PRAGMA fullfsync = ON")
            writer.executescript(_SCHEMA)
            reader = sqlite3.connect(self.path, timeout=0, isolation_level=None, check_same_thread=False)
        except BaseException:
            writer.close()
            raise
        self._writer, self._reader = writer, reader
        # A function app has no shutdown hook, so `close` may never be called.
        weakref.finalize(self, _close_connections, reader, writer)
        return writer

    def _disconnect(self) -> None:
        with self._reader_lock:
            connections = (self._reader, self._writer)
            self._reader = self._writer = None
        _close_connections(*filter(None, connections))


_creation_lock = threading.Lock()  # Process-wide, because POSIX file locks are.


def _create_private_file(path: Path) -> None:
    """Create the file with mode 0600. SQLite gives its WAL and shared-memory files the same mode."""
    # Closing any descriptor of a file drops every lock that this process holds on it. So a file
    # that exists is never opened here, and no other thread connects while a new one is open.
    with _creation_lock:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


def _close_connections(*connections: sqlite3.Connection) -> None:
    for connection in connections:
        connection.close()


def _read_rows(db: sqlite3.Connection, partition: str, keys: Sequence[str]) -> dict[str, Row]:
    results: list[Any] = []
    # Batched, because the thread must acquire the GIL again after each query.
    for start in range(0, len(keys), _MAX_KEYS_PER_QUERY):
        batch = keys[start : start + _MAX_KEYS_PER_QUERY]
        placeholders = ",".join("?" * len(batch))
        results += db.execute(_SELECT + f"key IN ({placeholders})", (partition, *batch)).fetchall()
    return {columns[0]: rows.decode_row(*columns) for columns in results}


@contextmanager
def _begin_transaction(db: sqlite3.Connection) -> Iterator[None]:
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _commit_changes(
    db: sqlite3.Connection, partition: str, changes: Sequence[Change], encoded: dict[str, rows.EncodedRow]
) -> dict[str, str]:
    version = secrets.token_hex(12)
    with _begin_transaction(db):
        for change in changes:
            primary_key = (partition, change.key)
            if change.version != ANY_VERSION:
                current = db.execute(
                    "SELECT version FROM rows WHERE part = ? AND key = ?", primary_key
                ).fetchone()
                if (current[0] if current else None) != change.version:
                    raise ConflictError(f"Row {change.key} has changed.")
            if isinstance(change, Put):
                data, extensions = encoded[change.key]
                values = (*primary_key, change.format_version, version, change.expires, data.decode())
                db.execute("INSERT OR REPLACE INTO rows VALUES (?, ?, ?, ?, ?, ?)", values)
                if extensions:
                    db.execute(
                        "INSERT INTO extensions (part, key, extensions) VALUES (?, ?, ?)",
                        (*primary_key, extensions.decode()),
                    )
            elif not db.execute("DELETE FROM rows WHERE part = ? AND key = ?", primary_key).rowcount:
                raise ConflictError(f"Row {change.key} does not exist.")
    return dict.fromkeys(encoded, version)
