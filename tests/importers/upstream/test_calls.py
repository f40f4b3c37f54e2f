import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.importers.upstream.scripted import (
    build_text_block,
    respond_with,
    respond_with_error,
    respond_with_result,
)
from tests.support.backend import close_connection, reserve_unreachable_url, respond, stall
from toolcrib import Caller
from toolcrib.context import current_context
from toolcrib.testing import Client

OUTCOME_UNKNOWN = "OUTCOME_UNKNOWN"


def respond_with_toolcrib_error(code, **fields):
    body = {
        "error": code,
        "message": "No.",
        "retryable": False,
        "hint": "Stop.",
        "correlation_id": "1",
        **fields,
    }
    return respond_with_result(build_text_block(json.dumps(body)), isError=True)


def test_start_up_sends_nothing_and_calls_share_one_session_and_connection(upstream):
    client = upstream.build_client(
        url=f"{upstream.backend.url}/mcp/?api-version=v1", headers={"X-Team": "shop"}
    )
    assert client.tools().keys() == {"up_get", "up_put"}
    assert upstream.backend.requests == []
    assert [client.call("up_get", id=number).error for number in range(3)] == [None] * 3
    assert len(upstream.get_requests("initialize")) == 1
    assert {(request.client_port, request.target) for request in upstream.backend.requests} == {
        (upstream.get_requests()[0].client_port, "/mcp/?api-version=v1")
    }
    expected_headers = {"mcp-session-id": "session-1", "mcp-protocol-version": "2025-03-26", "x-team": "shop"}
    assert expected_headers.items() <= upstream.get_requests()[2].headers.items()


def test_concurrent_first_calls_share_a_handshake(upstream):
    client = upstream.build_client()
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda number: client.call("up_get", id=number).error, range(8)))
    assert len(upstream.get_requests("initialize")) == 1


def test_sessions_and_tokens_are_isolated_per_caller(upstream):
    class PerCallerCredential:
        async def headers(self):
            return {"Authorization": current_context.get().caller.object_id}

    client = upstream.build_client(credential=PerCallerCredential())
    for name in ("ann", "bob", "ann", "bob"):
        assert client.acting_as(Caller(object_id=name)).call("up_get").error is None
    session_tokens = {
        (request.headers.get("mcp-session-id"), request.headers["authorization"])
        for request in upstream.backend.requests
    }
    assert session_tokens == {(None, "ann"), (None, "bob"), ("session-1", "ann"), ("session-6", "bob")}


@pytest.mark.parametrize(
    ("handler", "code"),
    [
        (close_connection, OUTCOME_UNKNOWN),
        (respond(status=500), OUTCOME_UNKNOWN),
        (respond(status=202), OUTCOME_UNKNOWN),
        (respond("<html>"), OUTCOME_UNKNOWN),
        (respond({"jsonrpc": "2.0", "id": 0, "result": {}}), OUTCOME_UNKNOWN),
        (respond_with_error(-32603), OUTCOME_UNKNOWN),
        (respond_with_error(-32006, "Out of paper."), OUTCOME_UNKNOWN),
        (respond_with_error(-32602, "Invalid tools/call result: no content"), OUTCOME_UNKNOWN),
        (respond_with_result(build_text_block("Not found."), isError=True), OUTCOME_UNKNOWN),
        (respond_with(result={"resultType": "input_required"}), OUTCOME_UNKNOWN),
        (respond_with_toolcrib_error(OUTCOME_UNKNOWN), OUTCOME_UNKNOWN),
        (respond_with_toolcrib_error("TIMEOUT"), OUTCOME_UNKNOWN),
        (respond_with_toolcrib_error("APPROVAL_REQUIRED"), "APPROVAL_REQUIRED"),
        (respond_with_toolcrib_error("UNAUTHENTICATED"), "FORBIDDEN"),
        (respond_with_error(-32602), "INVALID_ARGUMENT"),
        (respond_with_error(-32602, status=400), "INVALID_ARGUMENT"),
        (respond_with_error(-32007, "Consent at https://consent.example/a"), "CONSENT_REQUIRED"),
        (respond_with_error(-32006, "Consent at https://consent.example/a"), "CONSENT_REQUIRED"),
        (respond(status=401), "FORBIDDEN"),
        (respond(status=429), "RATE_LIMITED"),
    ],
)
def test_a_failed_write_releases_its_claim_only_after_a_definite_rejection(upstream, handler, code):
    client = upstream.build_client()
    upstream.enqueue_handlers(handler)
    assert client.call("up_put", id=1).error["error"] == code
    retry_error = client.call("up_put", id=1).error
    assert (retry_error and retry_error["error"], len(upstream.get_requests())) == (
        (OUTCOME_UNKNOWN, 1) if code == OUTCOME_UNKNOWN else (None, 2)
    )


@pytest.mark.parametrize(
    "handler",
    [
        respond_with_toolcrib_error("RESULT_TOO_LARGE", details={"executed": True}),
        respond_with_result({"type": "odd"}),
    ],
)
def test_a_write_whose_result_failed_has_taken_effect(upstream, handler):
    client = upstream.build_client()
    upstream.enqueue_handlers(handler)
    assert client.call("up_put", id=1).error["details"] == {"executed": True}
    assert client.call("up_put", id=1).error["error"] == "DUPLICATE_CALL"


@pytest.mark.parametrize("method", ["initialize", "tools/list"])
@pytest.mark.parametrize(
    "handler", [close_connection, respond(status=404), respond_with_error(-32603), stall()]
)
def test_an_unsent_write_releases_its_claim(upstream, method, handler):
    client = upstream.build_client(timeout=0.5)
    upstream.enqueue_handlers(handler, method=method)
    assert client.call("up_put", id=1).error["error"] in ("UNAVAILABLE", "TIMEOUT")
    upstream.backend.release()
    client.finish()
    assert (client.call("up_put", id=1).error, len(upstream.get_requests())) == (None, 1)


def test_an_expired_session_is_renewed_once(upstream):
    client = upstream.build_client()
    upstream.enqueue_handlers(respond(status=404))
    assert client.call("up_put", id=1).error is None
    assert len({request.headers["mcp-session-id"] for request in upstream.get_requests()}) == 2
    upstream.enqueue_handlers(*[respond_with_error(-32001, status=404)] * 2)
    assert client.call("up_put", id=2).error["error"] == "UNAVAILABLE"
    assert client.call("up_put", id=2).error is None


@pytest.mark.parametrize("method", ["initialize", "tools/list", "tools/call"])
@pytest.mark.parametrize(
    "message",
    [
        "Please visit https://consent.example/?a=1&b=2.",
        r'Failed {"message":"https://consent.example/?a=1\u0026b=2"}',
    ],
)
def test_a_consent_error_includes_its_url(upstream, method, message):
    upstream.enqueue_handlers(respond_with_error(-32006, message), method=method)
    error = upstream.build_client().call("up_put").error
    assert (error["error"], error["details"]) == (
        "CONSENT_REQUIRED",
        {"consent_url": "https://consent.example/?a=1&b=2"},
    )


def test_an_open_stream_is_closed_after_the_response(upstream):
    def stream(request):
        request_id = request.json()["id"]
        events = [{"method": "notifications/progress"}, {"id": request_id, "method": "ping"}]
        events.append({"id": request_id, "result": {"content": [build_text_block("Streamed.")]}})
        body = "".join(f": hello\r\nevent: message\r\ndata: {json.dumps(event)}\r\n\r\n" for event in events)
        request.handler.wfile.write(
            f"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n{body}".encode()
        )
        stall()(request)

    upstream.enqueue_handlers(stream)
    assert "Streamed." in upstream.build_client(timeout=5).call("up_get").text


def test_a_sessionless_server_gets_its_routing_headers(upstream):
    upstream.tools[0]["inputSchema"]["properties"]["city"] = {"type": "string", "x-mcp-header": "City"}
    upstream.enqueue_handlers(respond(status=400), method="initialize")
    upstream.enqueue_handlers(
        respond_with(result={"supportedVersions": ["2026-07-28"]}), method="server/discover"
    )
    assert upstream.build_client().call("up_get", city="Liège").error is None
    expected_headers = {
        "mcp-method": "tools/call",
        "mcp-name": "get",
        "mcp-param-city": "=?base64?TGnDqGdl?=",
    }
    assert expected_headers.items() <= upstream.get_requests()[0].headers.items()


def test_an_unreachable_upstream_affects_only_its_own_tools(upstream):
    with reserve_unreachable_url() as unreachable_url:
        client = Client(upstream.build_suite(), upstream.build_suite(name="dead", url=unreachable_url))
        errors = [client.call("dead_put", id=1).error for _ in range(6)]
    assert {error["error"] for error in errors} == {"UNAVAILABLE"}
    assert "keeps failing" in errors[-1]["message"]
    assert client.call("up_put", id=1).error is None


def test_rpc_errors_of_one_tool_do_not_open_the_breaker(upstream):
    client = upstream.build_client()
    upstream.enqueue_handlers(*[respond_with_error(-32603)] * 6)
    assert {client.call("up_get").error["error"] for _ in range(6)} == {"UPSTREAM_ERROR"}
    assert client.call("up_put").error is None


def test_different_free_form_arguments_are_different_actions(upstream):
    upstream.tools[1]["inputSchema"] = {"type": "object"}
    client = upstream.build_client()
    assert [client.call("up_put", size=size).error for size in (1, 2)] == [None, None]
    assert client.call("up_put", size=1).error["error"] == "DUPLICATE_CALL"
