"""Real `toolcrib serve` processes on one store and its queues, with a kill during a task."""

import asyncio
import json
import sqlite3
import threading
import time
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

import pytest

from tests.support import wait_until
from tests.support.azurite import build_settings, create_queues
from tests.support.server import serve
from toolcrib.storage import get_queue_name

APP_DIRECTORY = Path(__file__).with_name("tasks_app")
SIGNED_PATH = "/run?api-version=1&sp=%2Ftriggers%2Frun&token=Zm9vYmFyYmF6"


@pytest.fixture
def webhook():
    """Responds 503 to the first request, and appends later request bodies to `received`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = next(statuses, 202)
            if status == 202 and self.path == SIGNED_PATH:
                server.received.append(body)
            self.send_response(status)
            self.end_headers()

    statuses = iter([503])
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received = []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def environment(backend, tmp_path, webhook):
    url = f"http://127.0.0.1:{webhook.server_port}{SIGNED_PATH}"
    return {**backend(), "LEDGER_DIRECTORY": str(tmp_path), "TOOLCRIB_ESCALATION_WEBHOOK": url}


def call_tool(server, tool, **arguments):
    body = {
        "jsonrpc": "2.0",
        "id": 1,
        "method": "tools/call",
        "params": {"name": tool, "arguments": arguments},
    }
    headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
    with urlopen(Request(server.url, json.dumps(body).encode(), headers), timeout=30) as response:
        text = response.read().decode()
    result = json.loads(text[text.index("{") :])["result"]
    return result.get("structuredContent") or json.loads(result["content"][0]["text"])


def submit_task(server, tool, **arguments):
    result = call_tool(server, tool, **arguments)
    if "task_id" not in result:
        server.stop()  # Its output is complete only after it exits.
        pytest.fail(f"{tool} returned {result}. The server printed:\n{server.output}")
    return result["task_id"]


def wait_for_state(server, task_id, state):
    wait_until(lambda: call_tool(server, "get_task", task_id=task_id)["state"] == state)


def count_executions(ledger_directory, account):
    return len(list(ledger_directory.glob(f"{account}.*")))


def enqueue_messages(environment, *bodies, method="send"):
    async def send():
        queues = create_queues(environment)
        for body in bodies:
            await getattr(queues, method)(get_queue_name(build_settings(environment), "tasks"), body)
        await queues.close()

    asyncio.run(send())


def test_a_killed_worker_loses_no_task_and_repeats_no_write(environment, tmp_path, webhook):
    with serve(APP_DIRECTORY, env=environment) as killed_server:
        read_task_id = submit_task(killed_server, "count", account="read")
        write_task_id = submit_task(killed_server, "pay", account="write")
        killed_server.wait_for(r"(?s)(Running.*){2}")
        with serve(APP_DIRECTORY, env=environment) as surviving_server:
            # While the worker is alive, neither duplicate messages nor the visibility timeout restart a task.
            enqueue_messages(environment, read_task_id, write_task_id)
            time.sleep(2.5)
            for task_id in (read_task_id, write_task_id):
                assert call_tool(surviving_server, "get_task", task_id=task_id)["state"] == "running"
            assert "Running" not in surviving_server.output

            killed_server.process.kill()
            killed_server.process.wait(10)
            (tmp_path / "unblocked").touch()
            wait_for_state(surviving_server, read_task_id, "succeeded")
            wait_for_state(surviving_server, write_task_id, "unknown")
            retry = call_tool(surviving_server, "pay", account="write")
            assert retry["error"] == "OUTCOME_UNKNOWN"
            assert retry["details"]["task_id"] == write_task_id
            wait_until(lambda: webhook.received)
    assert count_executions(tmp_path, "read") == 2
    assert count_executions(tmp_path, "write") == 1
    assert {each["id"] for each in webhook.received} == {f"outcome_unknown-{write_task_id}"}
    assert "will be posted again" in surviving_server.output
    assert "Zm9vYmFyYmF6" not in killed_server.output + surviving_server.output


def test_duplicate_messages_run_nothing_twice_and_invalid_messages_are_dropped(environment, tmp_path):
    (tmp_path / "unblocked").touch()
    with serve(APP_DIRECTORY, env=environment) as first, serve(APP_DIRECTORY, env=environment) as second:
        enqueue_messages(environment, "not Base64!", method="put")
        enqueue_messages(environment, "not an id")
        task_ids = [
            submit_task((first, second)[index % 2], "pay", account=f"a{index}") for index in range(10)
        ]
        enqueue_messages(environment, *task_ids, *task_ids)
        for task_id in task_ids:
            wait_for_state(second, task_id, "succeeded")
        expected_lines = ("is not Base64", "holds no task id")
        wait_until(lambda: all(line in first.output + second.output for line in expected_lines))
    assert [count_executions(tmp_path, f"a{index}") for index in range(10)] == [1] * 10


def test_a_task_waits_for_an_instance_that_has_its_tool(environment, tmp_path):
    (tmp_path / "unblocked").touch()
    with serve(APP_DIRECTORY, env={**environment, "IS_OLD_INSTANCE": "1"}) as old_server:
        task_ids = [submit_task(old_server, "newest", account=f"a{index}") for index in range(20)]
        wait_until(lambda: old_server.output.count("waits for another instance") >= 20)
        assert "no tool named newest" in call_tool(old_server, "get_task", task_id=task_ids[0])["next_step"]
        with serve(APP_DIRECTORY, env=environment) as new_server:
            wait_until(lambda: "Running" in new_server.output)
            old_server.process.terminate()
            for task_id in task_ids:
                wait_for_state(new_server, task_id, "succeeded")
    assert [count_executions(tmp_path, f"a{index}") for index in range(20)] == [1] * 20


def test_hung_tasks_do_not_block_another_tools_tasks(environment, tmp_path):
    with serve(APP_DIRECTORY, env=environment) as server:
        hung_ids = [submit_task(server, tool, account=tool) for tool in ("count", "sync") * 30]
        wait_until(lambda: min(count_executions(tmp_path, "count"), count_executions(tmp_path, "sync")) >= 9)
        wait_for_state(server, submit_task(server, "echo", account="a"), "succeeded")
        # One on the shared queue's trigger, and batchSize plus newBatchThreshold on the tool's own.
        assert max(count_executions(tmp_path, "count"), count_executions(tmp_path, "sync")) <= 1 + 16 + 8
        (tmp_path / "unblocked").touch()
        for task_id in hung_ids:
            wait_for_state(server, task_id, "succeeded")
    assert count_executions(tmp_path, "count") == 30
    assert count_executions(tmp_path, "sync") == 30


def test_a_locked_state_file_starts_no_second_run(tmp_path):
    state_path = tmp_path / "state.db"
    environment = {
        "TOOLCRIB_STATE": str(state_path),
        "LEDGER_DIRECTORY": str(tmp_path),
        "SQLITE_WAIT_SECONDS": "0.5",
    }
    with serve(APP_DIRECTORY, env=environment) as server:
        task_ids = [submit_task(server, tool, account=tool) for tool in ("sync", "count", "pay")]
        server.wait_for(r"(?s)(Running.*){3}")
        with closing(sqlite3.connect(state_path)) as connection:
            connection.execute("BEGIN IMMEDIATE")
            time.sleep(4)  # Longer than the visibility timeout.
        time.sleep(2)
        assert [call_tool(server, "get_task", task_id=each)["state"] for each in task_ids] == ["running"] * 3
        (tmp_path / "unblocked").touch()
        for task_id in task_ids:
            wait_for_state(server, task_id, "succeeded")
    assert [count_executions(tmp_path, tool) for tool in ("sync", "count", "pay")] == [1, 1, 1]
