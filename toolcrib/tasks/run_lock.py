"""Evidence that a task's worker has crashed: a lock file that is still there, but no longer locked.

Only processes that share a file system see it. For the others, the evidence is the end of the lease.
The files are empty SQLite databases, because SQLite's locks are portable and also work within one process.
"""

import logging
import sqlite3
import tempfile
import weakref
from contextlib import closing, suppress
from pathlib import Path

from toolcrib.config.settings import AZURE_STATE, Settings
from toolcrib.storage import keys

log = logging.getLogger("toolcrib")


class RunLocks:
    """The lock files of one server's task runs.

    A cancelled run keeps its lock, because its threads continue. They reference this object through their
    context's `resources`, so it outlives them.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connections: dict[str, sqlite3.Connection] = {}
        weakref.finalize(self, _close_connections, self._connections).atexit = False

    def acquire(self, run_id: str) -> None:
        if run_id in self._connections:
            return
        try:
            path = self._get_path(run_id)
            path.touch(mode=0o600)
            self._connections[run_id] = _lock_file(path)
        except (OSError, sqlite3.Error) as error:
            log.info("Run %s has no lock file, so after a crash it waits for its lease: %s", run_id, error)
            self.remove(run_id)

    def remove(self, run_id: str) -> None:
        """Remove the lock file of a run that has ended or crashed, if there is one."""
        if connection := self._connections.pop(run_id, None):
            connection.close()
        with suppress(OSError, ValueError):
            self._get_path(run_id).unlink()

    def has_crashed(self, run_id: str) -> bool:
        try:
            with closing(_lock_file(self._get_path(run_id))):
                return True
        except OSError, ValueError, sqlite3.Error:
            return False

    def _get_path(self, run_id: str) -> Path:
        if not keys.is_id(run_id):
            raise ValueError(f"{run_id!r} is not a run id.")
        if self._settings.state == AZURE_STATE:
            return Path(tempfile.gettempdir(), f"toolcrib-run-{run_id}.lock")
        return Path(f"{self._settings.state}-run-{run_id}.lock").absolute()


def _lock_file(path: Path) -> sqlite3.Connection:
    """Lock the file. Raises sqlite3.Error if the file is absent or locked."""
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=rw", uri=True, timeout=0, isolation_level=None, check_same_thread=False
    )
    try:
        connection.execute("PRAGMA journal_mode = OFF")
        connection.execute("BEGIN EXCLUSIVE")
    except sqlite3.Error:
        connection.close()
        raise
    return connection


def _close_connections(connections: dict[str, sqlite3.Connection]) -> None:
    for connection in connections.values():
        connection.close()
