import asyncio
import os
import sqlite3
import stat
import subprocess
from contextlib import ExitStack, closing

import pytest

from tests.support import build_python_command
from toolcrib.storage import sqlite
from toolcrib.storage.sqlite import SqliteStore
from toolcrib.storage.store import Put, StoreError

COUNTER_PROGRAM = """
import asyncio, os, pathlib, sys
from toolcrib.storage.sqlite import SqliteStore
from toolcrib.storage.store import ConflictError, Put, read_one, get_version

async def increment(store):
    commit_count = 0
    while commit_count < 20:
        row = await read_one(store, "p", "n")
        try:
            await store.commit("p", [Put("n", {"n": row.data["n"] + 1 if row else 1}, get_version(row))])
            commit_count += 1
        except ConflictError:
            pass

print("ready", flush=True)
sys.stdin.read()
asyncio.run(increment(SqliteStore(pathlib.Path(sys.argv[1]))))
os._exit(0)
"""


@pytest.fixture
def store(tmp_path, run):
    store = SqliteStore(tmp_path / "new" / "state.db")
    yield store
    run(store.close())


def test_the_file_is_created_on_first_use_and_is_private(store, run):
    assert not store.path.parent.exists()
    run(store.commit("p", [Put("a", {}, None)]))
    paths = [store.path.parent, *store.path.parent.iterdir()]
    assert len(paths) == 4
    if os.name == "posix":
        assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in paths} == {0}


def test_processes_that_create_the_file_together_and_never_close_it_lose_no_write(store, run):
    command = build_python_command("-c", COUNTER_PROGRAM, store.path)
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [stack.enter_context(subprocess.Popen(command, **pipes)) for _ in range(4)]
        assert all(process.stdout.readline() for process in processes)
        for process in processes:
            process.stdin.close()
        assert [process.wait(60) for process in processes] == [0] * 4
    assert run(store.read("p", ["n"]))["n"].data == {"n": 80}


def test_a_write_that_waits_for_another_process_does_not_block_reads(store, run):
    async def read_while_locked(other_connection):
        commit_task = asyncio.create_task(store.commit("p", [Put("b", {}, None)]))
        await asyncio.sleep(0)
        assert list(await store.read("p", ["a", "b"])) == ["a"]
        assert not commit_task.done()
        other_connection.rollback()
        return await commit_task

    run(store.commit("p", [Put("a", {}, None)]))
    with closing(sqlite3.connect(store.path)) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        assert list(run(read_while_locked(other_connection))) == ["b"]


def test_a_lock_that_is_never_released_is_an_error(store, run, monkeypatch):
    run(store.purge("p", 0))  # Creates the file.
    monkeypatch.setattr(sqlite, "BUSY_TIMEOUT_SECONDS", 0.05)
    with closing(sqlite3.connect(store.path)) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="stayed locked"):
            run(store.commit("p", [Put("a", {}, None)]))


def test_a_file_that_is_not_a_database_is_named_and_left_unchanged(store, run):
    store.path.parent.mkdir()
    store.path.write_text("Somebody's notes. " * 20)
    with pytest.raises(StoreError, match=r"state\.db: file is not a database"):
        run(store.read("p", ["a"]))
    assert store.path.read_text() == "Somebody's notes. " * 20


def test_a_directory_that_cannot_be_created_is_a_recoverable_error(store, run):
    store.path.parent.touch()
    with pytest.raises(StoreError, match="Cannot use the state file"):
        run(store.read("p", ["a"]))
    store.path.parent.unlink()
    assert run(store.read("p", ["a"])) == {}


def test_a_corrupt_row_is_an_error(store, run):
    run(store.commit("p", [Put("a", {}, None)]))
    with closing(sqlite3.connect(store.path)) as other_connection, other_connection:
        other_connection.execute("UPDATE rows SET data = '{'")
    with pytest.raises(StoreError, match="Row a is corrupt"):
        run(store.read("p", ["a"]))
