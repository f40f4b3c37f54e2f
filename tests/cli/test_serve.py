import json
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import pytest

from tests.cli.sample import APP, write_app
from tests.emulator.raw_client import RawClient, encode_request, read_event
from tests.support import run_cli
from tests.support.server import serve
from toolcrib.config.settings import MCP_PATH


def create_client(server):
    return RawClient(urlsplit(server.url).port)


def call_tool(server, name, path=MCP_PATH):
    response = create_client(server).post(encode_request("tools/call", name=name, arguments={}), path=path)
    return response.message["result"]["content"][0]["text"]


def get_startup_error(*arguments):
    process = run_cli("serve", *arguments)
    assert (process.returncode, process.stdout) == (1, "")
    [line] = process.stderr.splitlines()
    return line


@pytest.mark.parametrize("source", ["option", "environment", "settings"])
def test_the_key_is_required_and_never_printed(tmp_path, source):
    settings = {"TOOLCRIB_KEY": "s3cret"}
    if source == "settings":
        (tmp_path / "local.settings.json").write_text(json.dumps({"Values": settings}))
    arguments = ["--key", "s3cret"] if source == "option" else []
    with serve(write_app(tmp_path), *arguments, env=settings if source == "environment" else None) as server:
        assert create_client(server).post(encode_request("ping")).status == 401
        assert call_tool(server, "echo", MCP_PATH + "?code=s3cret") == "{}"
        assert "error" in call_tool(server, "fail", MCP_PATH + "?code=s3cret")
    entry, _ = json.JSONDecoder().raw_decode(server.stdout, server.stdout.index("{"))
    assert entry["servers"]["toolcrib"]["url"] == server.url
    assert entry["inputs"][0]["password"] is True
    assert "echo was called" in server.stderr
    assert "s3cret" not in server.output


def test_dev_is_set_before_the_app_is_imported(tmp_path):
    with serve(write_app(tmp_path), "--dev") as server:
        assert "dev=1" in call_tool(server, "about")


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send these signals")
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_calls_finish_and_ends_streams(tmp_path, signal_number):
    with (
        serve(write_app(tmp_path)) as server,
        create_client(server).stream() as stream,
        ThreadPoolExecutor() as pool,
    ):
        read_event(stream)
        result = pool.submit(call_tool, server, "slow")
        server.wait_for("slow has started")
        server.process.send_signal(signal_number)
        assert result.result(10) == "finished"
        assert server.process.wait(10) == 0
    assert "Traceback" not in server.stderr


def test_a_busy_port_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"Port {port} is in use" in get_startup_error(write_app(tmp_path), "--port", port)


def test_a_missing_app_is_named(tmp_path):
    assert "no function_app.py" in get_startup_error(tmp_path, "--port", 0)


@pytest.mark.parametrize(("code", "cause"), [("import absent", "'absent'"), ("def (", "SyntaxError")])
def test_an_import_error_names_the_users_line(tmp_path, code, cause):
    (tmp_path / "mine.py").write_text(f"\n{code}\n")
    message = get_startup_error(write_app(tmp_path, "import mine"), "--port", 0)
    assert "mine.py, line 2" in message
    assert cause in message


def test_remote_access_is_rejected_without_a_key(tmp_path):
    assert "needs a key" in get_startup_error(
        write_app(tmp_path), "--port", 0, "--allow-host", "mcp.example.com"
    )


def test_reload_survives_a_broken_edit_and_ends_with_its_server(tmp_path):
    with serve(write_app(tmp_path), "--reload", "--key", "k") as server:
        assert "version-1" in call_tool(server, "about", MCP_PATH + "?code=k")
        write_app(tmp_path, "def (")
        server.wait_for("SyntaxError")
        write_app(tmp_path, APP.replace("version-1", "version-2"))
        server.wait_for(r"(?s)MCP endpoint.*MCP endpoint", stream="stdout")
        assert "version-2" in call_tool(server, "about", MCP_PATH + "?code=k")
        assert create_client(server).post(encode_request("ping")).status == 401
    with pytest.raises(ConnectionError):
        create_client(server).post(encode_request("ping"))


def test_dev_mode_is_rejected_with_remote_access(tmp_path):
    arguments = "--port", 0, "--dev", "--key", "k", "--allow-host", "mcp.example.com"
    assert "loopback only" in get_startup_error(write_app(tmp_path), *arguments)
