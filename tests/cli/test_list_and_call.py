import json
import socket
import sys
from importlib.metadata import version

import pytest

from tests.cli.sample import write_app
from tests.support import run_cli
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.cli.call import convert_arguments
from toolcrib.cli.output import UsageError


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return write_app(tmp_path_factory.mktemp("app"))


@pytest.fixture(scope="module")
def url(app):
    with serve(app, "--key", "s3cret") as server:
        yield server.url


@pytest.fixture(params=["app", "url"])
def run_command(request, app, url, capsys):
    """Run a command against the local app or its URL, and return the status, stdout and stderr."""

    def run_command(*argv):
        if request.param == "url":
            return main([*argv, "--url", url, "--key", "s3cret"]), *capsys.readouterr()
        process = run_cli(*argv, "--app", app)
        return process.returncode, process.stdout, process.stderr

    return run_command


def test_list_shows_signatures_with_control_characters_escaped(run_command):
    status, stdout, _ = run_command("list")
    assert status == 0
    assert "  echo [text] [count] [flag]\n      Echo \\u001b[31mit.\n" in stdout
    assert "  notes://{id}\n" in stdout


def test_list_as_json(run_command):
    lists = json.loads(run_command("list", "--json")[1])
    assert [tool["name"] for tool in lists["tools"]] == ["echo", "about", "fail", "slow"]
    assert lists["resourceTemplates"] == [{"name": "note", "uriTemplate": "notes://{id}"}]


def test_call_converts_its_values_and_prints_only_the_result(run_command):
    status, stdout, _ = run_command("call", "ECHO", "text=007", "--json", "count=7", "flag=True")
    assert status == 0
    assert json.loads(json.loads(stdout)["content"][0]["text"]) == {"text": "007", "count": 7, "flag": True}


def test_call_sends_the_token_and_escapes_the_result(run_command, monkeypatch):
    monkeypatch.setenv("TOOLCRIB_TOKEN", "abc")
    assert run_command("call", "about")[1] == "version-1 dev=None Bearer abc \\u001b[2J\n"


@pytest.mark.parametrize(
    ("argv", "status", "text"),
    [
        (["fail"], 1, "An error occurred invoking 'fail'."),
        (["absent"], 1, "Unknown tool: 'absent'"),
        (["absent", "--json"], 1, '"code": -32602'),
        (["echo", "text"], 2, "key=value"),
        (["echo", "count=many"], 2, "count must be a whole number"),
    ],
)
def test_a_failed_call_exits_1_and_bad_usage_2(run_command, argv, status, text):
    code, stdout, stderr = run_command("call", *argv)
    assert code == status
    assert text in stdout + stderr


def test_a_wrong_key_is_reported_and_not_printed(url):
    process = run_cli("list", "--url", url + "?code=wr0ng")
    assert process.returncode == 1
    assert "401" in process.stderr
    assert "wr0ng" not in process.stderr


def test_an_unreachable_server_is_reported_in_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        process = run_cli("list", "--url", f"http://127.0.0.1:{unused.getsockname()[1]}/")
    assert process.returncode == 1
    assert process.stderr.startswith("toolcrib: The server at 127.0.0.1")
    assert len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("server_url", "status", "text"),
    [
        ("localhost:7071", 2, "must look like"),
        ("http://mcp.example.com/", 2, "only over https"),
        ("http://user:pw@127.0.0.1:1/", 1, "cannot have a password"),
    ],
)
def test_an_unusable_url_is_reported_with_its_cause(monkeypatch, capsys, server_url, status, text):
    monkeypatch.setitem(sys.modules, "toolcrib.http.transport", None)  # Nothing can be sent.
    assert main(["list", "--url", server_url, "--key", "k"]) == status
    assert text in capsys.readouterr().err


def test_a_url_needs_neither_the_official_sdk_nor_httpx(url, monkeypatch):
    for module in ("mcp", "httpx2"):
        monkeypatch.setitem(sys.modules, module, None)
    assert main(["call", "about", "--url", url, "--key", "s3cret"]) == 0


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"toolcrib {version('toolcrib')}\n"


@pytest.mark.parametrize("argv", [[], ["absent"], ["call"], ["serve", "--port", "70000"]])
def test_bad_usage_exits_2(argv):
    with pytest.raises(SystemExit, match="2"):
        main(argv)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["integer", "null"]}, "null", None),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/$defs/a~1b"}, "1", "1"),
        ({"$ref": "#/properties/a"}, "1", 1),
        ({"type": "array"}, '["a", 1.5]', ["a", 1.5]),
        ({"type": "integer"}, "9007199254740993", 2**53 + 1),
        ({}, "NaN", "NaN"),
    ],
)
def test_values_follow_the_schema(schema, text, value):
    root = {"properties": {"a": schema}, "$defs": {"Code": {"enum": ["1", "2"]}, "a/b": {"type": "string"}}}
    assert convert_arguments({"a": text}, root) == {"a": value}


@pytest.mark.parametrize("text", ["0.10000000000000000001", "1e400", "1,5", "true"])
def test_a_number_that_would_lose_precision_is_rejected(text):
    with pytest.raises(UsageError):
        convert_arguments({"a": text}, {"properties": {"a": {"type": "number"}}})
