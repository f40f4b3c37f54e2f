"""Replays what the real extension was recorded doing, and compares both sides of the host."""

import base64
import json
import re
import time
from decimal import Decimal
from pathlib import Path

import azure.functions as func
import pytest

from tests.emulator.raw_client import read_event, run_emulator
from toolcrib.config.host import HostConfig
from toolcrib.emulator.app import LoadedApp, index_app
from toolcrib.emulator.extension import VERSIONS, Extension

RECORDINGS = {
    path.stem: json.loads(path.read_text("utf-8"))
    for path in sorted(Path(__file__).with_name("recordings").glob("*.json"))
}

# Every way in which the host differs from the recordings.
FORBIDDEN = {"http-foreign-origin"}  # 403, where the extension answers.
BAD_REQUEST = {  # 400 and a JSON-RPC error, where the extension gives an empty 500.
    name for name, case in RECORDINGS.items() if case.get("response", {}).get("status") == 500
}
NOT_LOCAL = {"cloud-session", "older-extensions"}  # Azure's encrypted session ids; versions before 1.5.0.
# Header names that .NET does not know keep the client's case there, and are in lower case here.
LOWER_CASED = {"X-Custom-Header", "X-Twice", "MCP-Protocol-Version", "Mcp-Method", "Mcp-Name"}

SINGLE_REQUESTS = sorted(RECORDINGS.keys() - NOT_LOCAL - {"bindings", "sse-session"})


def parse_exactly(text):
    """Parse JSON so that 1.0 differs from 1 and no digit is lost."""
    return json.loads(text, parse_float=lambda number: Decimal(number).as_tuple())


class Probe:
    """The recorded app. Its functions record their arguments, and return or raise as in the recording."""

    def __init__(self):
        self.invocation = None
        self.calls = []
        self.app = func.FunctionApp()
        for function in RECORDINGS["bindings"]["functions"]:
            self._declare(function["name"], **function["bindings"][0])

    def _declare(self, function_name, /, name, direction, **fields):
        def run(context):
            self.calls.append((function_name, context))
            if "raised" in self.invocation:
                raise ValueError(self.invocation["raised"]["message"])
            returned = self.invocation["returned"]
            return base64.b64decode(returned["base64"]) if "base64" in returned else returned.get("value")

        run.__name__ = function_name
        self.app.generic_trigger(arg_name=name, **fields)(run)

    def expect(self, invocation):
        self.invocation = invocation
        self.calls.clear()

    def check(self):
        if self.invocation is None:
            assert self.calls == []
            return
        [(name, argument)] = self.calls
        assert name == self.invocation["function"]
        assert type(argument).__name__ == self.invocation["argument_type"]
        recorded = self.invocation["payload"]
        for header in LOWER_CASED:
            recorded = recorded.replace(f'"{header}":', f'"{header.lower()}":')
        assert parse_exactly(
            argument if isinstance(argument, str) else json.dumps(argument._data)
        ) == parse_exactly(recorded)


@pytest.fixture(scope="module", params=VERSIONS)
def host(request):
    probe = Probe()
    loaded = LoadedApp(
        index_app(probe.app).functions, HostConfig.from_json(RECORDINGS["bindings"]["host_json"])
    )
    with run_emulator(Extension(loaded, version=request.param)) as client:
        yield client, probe, request.param


def check_headers(headers, recorded):
    actual = {name.lower(): value for name, value in headers.items()}
    expected = {name.lower(): value for name, value in recorded.items()}
    for framing in ("date", "connection", "content-length", "transfer-encoding"):
        actual.pop(framing, None)
        expected.pop(framing, None)
    if expected.pop("mcp-session-id", None):
        assert re.fullmatch(r"\w{16}\|\w{16}", actual.pop("mcp-session-id"))
    assert actual == expected


def check_response(response, recorded):
    assert response.status == recorded["status"]
    check_headers(response.headers, recorded["headers"])
    if response.message is None:
        assert response.text == recorded["body"]
    else:
        framing = re.compile(r"(event: message\ndata: )?([^\n]+)(\n\n)?")
        actual, expected = framing.fullmatch(response.text), framing.fullmatch(recorded["body"])
        assert (actual[1], parse_exactly(actual[2]), actual[3]) == (
            expected[1],
            parse_exactly(expected[2]),
            expected[3],
        )


@pytest.mark.parametrize("name", SINGLE_REQUESTS)
def test_a_request_is_handled_as_recorded(host, name):
    client, probe, version = host
    case = {**RECORDINGS[name], **RECORDINGS[name].get(f"on_{version}", {})}
    probe.expect(case["invocation"])

    response = client.send(**case["request"])

    probe.check()
    if name in FORBIDDEN | BAD_REQUEST:
        assert response.status == (403 if name in FORBIDDEN else 400)
        assert response.message["error"].keys() == {"code", "message"}
    else:
        check_response(response, case["response"])


def test_an_sse_session_matches_the_recording(host):
    client, probe, _ = host
    opening, *posts, after_close = RECORDINGS["sse-session"]["steps"]
    session_pattern = re.compile(r"azmcpcs=(\w{16})\|(\w{16})")

    with client.stream(opening["request"]["path"], opening["request"]["headers"]) as stream:
        assert stream.status == opening["response"]["status"]
        check_headers(stream.headers, opening["response"]["headers"])
        name, endpoint = read_event(stream)
        actual, expected = (
            session_pattern.search(endpoint),
            session_pattern.search(opening["stream_events"][0]),
        )

        def replace_session_id(step):
            return json.loads(
                json.dumps(step).replace(expected[1], actual[1]).replace(expected[2], actual[2])
            )

        assert [f"event: {name}\ndata: {endpoint}\n\n"] == replace_session_id(opening)["stream_events"]
        for step in map(replace_session_id, posts):
            probe.expect(step["invocation"])
            check_response(client.send(**step["request"]), step["response"])
            for recorded in step["stream_events"]:
                name, data = read_event(stream)
                assert (name, parse_exactly(data)) == (
                    "message",
                    parse_exactly(recorded.partition("data: ")[2]),
                )
            probe.check()

    after_close = replace_session_id(after_close)
    deadline = time.monotonic() + 5
    while (response := client.send(**after_close["request"])).status == 202:
        assert time.monotonic() < deadline, "the host did not notice that the stream was closed"
    check_response(response, after_close["response"])
