"""`toolcrib serve` under signals, with hung functions and with output that nobody reads."""

import json
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import pytest

from tests.emulator.raw_client import HEADERS, RawClient, encode_request, read_event
from tests.support import ROOT, build_python_command
from tests.support.server import ENDPOINT, serve
from toolcrib.config.settings import MCP_PATH

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals"),
]

APP = '''
import asyncio, atexit, logging, os, sys, threading, time
from pathlib import Path

import azure.functions as func

from toolcrib import Suite, register
from toolcrib.emulator import server

server.SHUTDOWN_SECONDS = float(os.environ.get("GRACE_SECONDS", server.SHUTDOWN_SECONDS))
atexit.register(Path("exit-handler-ran").touch)
suite = Suite("test")


def block_forever():
    print("blocked")
    threading.Event().wait()


@suite.tool(effect="write")
def pay(invoice: str) -> str:
    """Pay once the test has created the file `release`."""
    print("payment started")
    while not Path("release").exists():
        time.sleep(0.02)
    return "paid"


@suite.tool(effect="read", timeout=0.2)
def hang_in_tool() -> str:
    """Hang."""
    block_forever()


@suite.tool(effect="read", timeout=0.2)
async def hang_in_default_executor() -> str:
    """Hang."""
    await asyncio.to_thread(block_forever)


@suite.tool(effect="read")
async def block_event_loop() -> str:
    """Hang."""
    block_forever()


@suite.tool(effect="read")
async def emit(target: str, line_count: int) -> str:
    """Write lines of 1 kB."""
    line = "payload " + "." * 1000
    for _ in range(line_count):
        if target == "log":
            logging.getLogger("app").info(line)
        elif target == "bytes":
            sys.stderr.buffer.write(f"{line}\\n".encode())
        else:
            print(line, file=getattr(sys, target), flush=True)
    return "emitted"


app = func.FunctionApp()
register(app, suite)


@app.mcp_tool_trigger(arg_name="context", tool_name="hang_in_trigger", description="")
def hang_in_trigger(context):
    block_forever()


@app.mcp_tool_trigger(arg_name="context", tool_name="ignore_cancellation", description="")
async def ignore_cancellation(context):
    print("blocked")
    while True:
        try:
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            pass


if os.environ.get("HUNG_TIMER"):

    @app.timer_trigger(arg_name="timer", schedule="01:00:00", run_on_startup=True)
    def hang_in_timer(timer):
        block_forever()
'''


@pytest.fixture
def app_directory(tmp_path):
    (tmp_path / "function_app.py").write_text(APP)
    return tmp_path


def create_client(url):
    return RawClient(urlsplit(url).port)


def call_tool(client, name, **arguments):
    return client.post(encode_request("tools/call", name=name, arguments=arguments)).message["result"]


def start_call(client, name, **arguments):
    body = encode_request("tools/call", name=name, arguments=arguments)
    return closing(client.start("POST", MCP_PATH, {**HEADERS, "Content-Length": len(body)}, body))


@contextmanager
def serve_without_reading(app_directory, stderr=subprocess.PIPE):
    command = build_python_command("-m", "toolcrib", "serve", app_directory, "--port", 0)
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            url = next(match[1] for line in process.stdout if (match := ENDPOINT.search(line)))
            yield process, create_client(url)
        finally:
            process.kill()


@pytest.mark.parametrize("grace_seconds", ["30", "0.1"])
def test_a_write_over_sse_is_answered_after_sigterm(app_directory, grace_seconds):
    with serve(app_directory, env={"GRACE_SECONDS": grace_seconds}) as server:
        client = create_client(server.url)
        with client.stream() as stream, client.stream() as idle_stream:
            read_event(idle_stream)
            request = encode_request("tools/call", name="pay", arguments={"invoice": "INV-1"})
            assert client.post(request, path=f"{MCP_PATH}/{read_event(stream)[1]}").status == 202
            server.wait_for("payment started")
            server.process.terminate()
            assert idle_stream.read() == b""
            if grace_seconds == "0.1":
                server.wait_for("Waiting up to")
            (app_directory / "release").touch()
            assert json.loads(read_event(stream)[1])["result"]["content"][0]["text"] == "paid"
            assert stream.read() == b""
        assert server.process.wait(20) == 0
    assert "Traceback" not in server.stderr


def test_a_write_that_outlasts_the_grace_period_is_answered(app_directory):
    with serve(app_directory, env={"GRACE_SECONDS": "0.1"}) as server, ThreadPoolExecutor() as pool:
        result = pool.submit(call_tool, create_client(server.url), "pay", invoice="INV-1")
        server.wait_for("payment started")
        server.process.terminate()
        server.wait_for("Waiting up to")
        (app_directory / "release").touch()
        assert result.result(20)["content"][0]["text"] == "paid"
        assert server.process.wait(20) == 0


@pytest.mark.parametrize(
    ("name", "signal_number"), [("hang_in_tool", signal.SIGTERM), ("hang_in_default_executor", signal.SIGINT)]
)
def test_the_thread_of_a_timed_out_read_does_not_prevent_exit(app_directory, name, signal_number):
    with serve(app_directory) as server:
        assert "TIMEOUT" in json.dumps(call_tool(create_client(server.url), name))
        server.process.send_signal(signal_number)
        assert server.process.wait(20) == 0
    assert (app_directory / "exit-handler-ran").exists()
    assert "Traceback" not in server.stderr


@pytest.mark.parametrize("name", ["hang_in_trigger", "ignore_cancellation"])
def test_hung_triggers_do_not_prevent_exit_after_the_grace_period(app_directory, name):
    with (
        serve(app_directory, env={"GRACE_SECONDS": "0.1", "HUNG_TIMER": "1"}) as server,
        start_call(create_client(server.url), name),
    ):
        server.wait_for(r"(?s)blocked.*blocked")
        server.process.terminate()
        assert server.process.wait(20) == 0
    assert "Exiting without waiting" in server.stderr
    assert (app_directory / "exit-handler-ran").exists()


def test_a_second_sigint_ends_the_wait_for_a_write(app_directory):
    with (
        serve(app_directory, env={"GRACE_SECONDS": "0.1"}) as server,
        start_call(create_client(server.url), "pay", invoice="INV-1"),
    ):
        server.wait_for("payment started")
        server.process.send_signal(signal.SIGINT)
        server.wait_for("Waiting up to")
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 0
    assert "Traceback" not in server.stderr


def test_repeated_sigint_ends_a_process_whose_event_loop_is_blocked(app_directory):
    with serve(app_directory) as server, start_call(create_client(server.url), "block_event_loop"):
        server.wait_for("blocked")
        for _ in range(100):
            server.process.send_signal(signal.SIGINT)
            time.sleep(0.1)
            if server.process.poll() is not None:
                break
        assert server.process.returncode == -signal.SIGINT


def test_unread_output_blocks_neither_calls_nor_sigterm(app_directory):
    with serve_without_reading(app_directory) as (process, client):
        for _ in range(300):  # The audit records alone fill the pipe.
            assert not call_tool(client, "emit", target="log", line_count=0).get("isError")
        for target in ("log", "bytes", "stdout", "stderr", "__stderr__"):
            assert not call_tool(client, "emit", target=target, line_count=200).get("isError")
        assert client.send("GET", "/", {}).status == 400  # uvicorn logs the missing Host header.
        process.terminate()
        assert process.wait(20) == 0


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["separate", "merged"])
def test_every_line_is_either_written_whole_or_counted_as_dropped(app_directory, stderr):
    with serve_without_reading(app_directory, stderr) as (process, client):
        call_tool(client, "emit", target="stderr", line_count=20_000)
        process.terminate()
        output = (process.stderr or process.stdout).read()
    written_count = len(re.findall(r"(?m)^payload \.{1000}$", output))
    audit_count = output.count('{"audit":1,')
    dropped_count = sum(map(int, re.findall(r"(?m)^toolcrib: dropped (\d+) lines", output)))
    assert len(output) < 9_000_000
    assert written_count + audit_count + dropped_count == 20_001


def test_a_burst_larger_than_the_buffer_reaches_a_reader_that_keeps_up(app_directory):
    with serve_without_reading(app_directory) as (process, client), ThreadPoolExecutor() as pool:
        output = pool.submit(process.stderr.buffer.read)
        call_tool(client, "emit", target="stderr", line_count=12_000)
        process.terminate()
        assert output.result(20).count(b"payload") == 12_000


def test_a_closed_pipe_does_not_fail_a_tool_that_prints(app_directory):
    with serve_without_reading(app_directory) as (process, client):
        process.stdout.close()
        process.stderr.close()
        assert not call_tool(client, "emit", target="stdout", line_count=10).get("isError")
        process.terminate()
        assert process.wait(20) == 0
