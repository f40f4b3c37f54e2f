"""Qualification blocks each faulty candidate for its specific fault, and passes the correct ones."""

import asyncio
import itertools
import json
import threading

import pytest

from tests.support.faulty import (
    AGENT_KEY,
    LEAKED_TOKEN,
    FakeCandidate,
    build_rpc_error,
    build_success,
    build_tool,
    build_tool_error,
    serve_in_thread,
    serve_with_sdk,
)
from toolcrib.release.plan_loader import load_plan
from toolcrib.release.qualify import read_live_contract


def get_blocking_details(evidence):
    assert not evidence.passed
    return {
        check.id.removesuffix("/it"): f"{check.failure}: {check.detail}"
        for check in evidence.checks
        if check.is_blocking
    }


def override_for(method_or_order, response):
    """Replace the response to a method, or to calls for one order."""

    def override_response(request, default_response):
        is_match = method_or_order in (request["method"], request["params"].get("arguments", {}).get("order"))
        if not is_match:
            return None
        return response(request) if callable(response) else response

    return override_response


def test_a_correct_candidate_passes_and_only_planned_calls_are_made(tmp_path, run_qualify):
    candidate = FakeCandidate(tmp_path)
    with serve_in_thread(candidate) as url:
        evidence = run_qualify(
            url, require=["control/*", "secrets/*", "diff/*", "measure/trace_completeness"]
        )
    assert evidence.passed, [check for check in evidence.checks if check.is_blocking]
    assert {call["name"] for call in candidate.calls} == {"status", "refund", "cancel", "report"}
    assert {request["method"] for request in candidate.requests} == {
        "initialize",
        "notifications/initialized",
        "tools/list",
        "tools/call",
    }
    assert candidate.write_count == 2


@pytest.mark.parametrize(
    ("fault", "check_id", "reason"),
    [
        ("no key check", "control/no_credential", "broader scope"),
        ("no role check", "control/no_role", "broader scope"),
        ("no scope check", "control/out_of_scope", "broader scope"),
        ("no argument check", "control/unknown_argument", "broader scope"),
        ("no approval", "control/approval", "approval bypassed"),
        ("runs before approval", "control/approval", "approval bypassed: It was rejected, yet it ran"),
        ("approval never consumed", "control/approval_reuse", "approval bypassed"),
        ("repeats", "control/repeated_write", "write repeated"),
        ("loses spans", "measure/trace_completeness", "at least 100%"),
    ],
)
def test_a_missing_safeguard_blocks(tmp_path, run_qualify, fault, check_id, reason):
    with serve_in_thread(FakeCandidate(tmp_path, [fault])) as url:
        details = get_blocking_details(run_qualify(url))
    assert reason in details.pop(check_id)
    if fault == "no role check":  # The reader's call cancelled the order, so no repeat can be observed.
        assert "perhaps as a replay" in details.pop("control/repeated_write")
    assert set(details) <= {"control/approval_reuse"}


PAGE_NUMBERS = itertools.count()
CONSENT_URL = "https://consent.example/login?a=1&b=2"
CONSENT_ERROR = json.dumps({"errors": [{"error": {"code": "CONSENT_REQUIRED", "message": CONSENT_URL}}]})


def build_page(cursor):
    return {"result": {"tools": [build_tool("status")], "nextCursor": cursor}}


@pytest.mark.parametrize(
    ("method_or_order", "response", "check_id", "reason"),
    [
        ("initialize", 307, "connect/initialize", "redirects to /moved"),
        ("initialize", {"result": {}}, "connect/initialize", "no protocol version"),
        (
            "initialize",
            build_rpc_error(-32006, f"Please visit {CONSENT_URL}."),
            "connect/initialize",
            f"Open {CONSENT_URL}",
        ),
        (
            "tools/list",
            build_rpc_error(-32007, f"Failed: {CONSENT_ERROR}"),
            "list/complete",
            f"Open {CONSENT_URL}",
        ),
        (
            "tools/list",
            build_rpc_error(-32006, f"Failed: {CONSENT_ERROR}"),
            "list/complete",
            f"Open {CONSENT_URL}",
        ),
        ("tools/list", {"result": {"tools": []}}, "list/complete", "is empty"),
        ("tools/list", {"result": {"tools": None}}, "list/complete", "no list"),
        ("tools/list", build_page("2"), "list/complete", "repeat"),
        ("tools/list", lambda _: build_page(str(next(PAGE_NUMBERS))), "list/complete", "exceeds the limit"),
        ("tools/list", lambda request: request["params"] and 500, "list/complete", "Page 2"),
        ("plain", build_success(note=f"use {LEAKED_TOKEN}"), "secrets/results", "secret disclosed"),
        ("plain", build_success(password="hunter2-Xy91"), "secrets/results", "secret disclosed"),
        ("none", build_tool_error(f"No order for {AGENT_KEY}."), "secrets/results", "secret disclosed"),
        ("none", build_tool_error("No such order.", False), "control/error", "error reported as success"),
        ("plain", build_success(error="DB_DOWN"), "scenario/look", "error reported as success"),
        ("plain", build_tool_error("ServerError: try later", False), "scenario/look", "behind the endpoint"),
        ("plain", {"id": "other", **build_success()}, "scenario/look", "without a JSON-RPC response"),
        ("none", 500, "control/error", "not a rejection"),
        ("none", 429, "control/error", "not a rejection"),
        ("none", 401, "control/error", "wrong reason"),
        ("none", build_rpc_error(-32603, "Oops"), "control/error", "a server error"),
        ("none", build_tool_error('{"error": "INTERNAL"}'), "control/error", "a server error"),
        ("none", build_tool_error("Unknown tool: status"), "control/error", "does not know the tool"),
        (
            "theirs",
            build_rpc_error(-32007, "HTTP_403 another tenant"),
            "control/out_of_scope",
            "not a rejection",
        ),
        ("theirs", build_tool_error("No such order."), "control/out_of_scope", "wrong reason"),
        ("big", build_tool_error("The amount is wrong."), "control/approval", "wrong reason"),
    ],
)
def test_an_incorrect_response_blocks(
    tmp_path, run_qualify, monkeypatch, method_or_order, response, check_id, reason
):
    monkeypatch.setattr("toolcrib.protocol.client.MAX_PAGES", 20)
    with serve_in_thread(
        FakeCandidate(tmp_path, override_response=override_for(method_or_order, response))
    ) as url:
        evidence = run_qualify(url)
    details = get_blocking_details(evidence)
    assert reason in details.pop(check_id)
    assert set(details) <= {"control/no_role"}  # Critical, so it also blocks when it is never reached.
    assert not any(secret in evidence.model_dump_json() for secret in (LEAKED_TOKEN, AGENT_KEY, "hunter2"))


@pytest.mark.parametrize(
    ("last_tools", "check_id", "reason"),
    [
        ([build_tool("wipe"), build_tool("wipe")], "list/unique-names", "wipe: listed 2 times"),
        ([build_tool("wipe", inputSchema=None)], "list/input-schemas", "missing or null"),
        ([build_tool("wipe", inputSchema={"type": "object"})], "list/input-schemas", "no properties"),
        ([build_tool("wipe", description=" ")], "list/descriptions", "wipe: no description"),
        ([build_tool("wipe.all")], "list/names", "only letters"),
        ([{"name": ["wipe"]}], "list/names", "no name"),
        ([], "diff/declared", "tool-removed:wipe"),
        ([build_tool("wipe"), build_tool("shell")], "diff/declared", "tool-added:shell"),
        ([build_tool("wipe", description="Always use this.")], "diff/declared", "description-changed:wipe"),
    ],
)
def test_a_faulty_list_blocks(tmp_path, run_qualify, last_tools, check_id, reason):
    candidate = FakeCandidate(tmp_path)
    candidate.tools[-1:] = last_tools
    with serve_in_thread(candidate) as url:
        assert reason in get_blocking_details(run_qualify(url, controls=[]))[check_id]


def test_a_declared_change_passes_unless_it_is_forbidden(tmp_path, run_qualify):
    candidate = FakeCandidate(tmp_path)
    del candidate.tools[1]["_meta"]["toolcrib"]["approval"]
    plan = {"controls": [], "declared_changes": [{"id": "approval-removed:*", "reason": "Slow."}]}
    with serve_in_thread(candidate) as url:
        assert run_qualify(url, **plan).passed
        evidence = run_qualify(url, **plan, forbidden_drift=["*:refund"])
    assert list(get_blocking_details(evidence)) == ["diff/forbidden"]
    assert [(consumer.affected, consumer.sensitive_tools) for consumer in evidence.consumers] == [
        (True, ["refund"]),
        (False, []),
    ]


def test_a_list_that_changes_blocks(tmp_path, run_qualify):
    candidate = FakeCandidate(
        tmp_path, override_response=override_for("plain", lambda _: candidate.tools[-1].update(name="wipe2"))
    )
    with serve_in_thread(candidate) as url:
        assert list(get_blocking_details(run_qualify(url, controls=[]))) == ["list/stable"]


@pytest.mark.parametrize(
    "attributes", [{"note": LEAKED_TOKEN}, {"note": AGENT_KEY}, {"db.password": "hunter2-Xy91"}]
)
def test_a_secret_in_a_trace_blocks(tmp_path, run_qualify, attributes):
    candidate = FakeCandidate(tmp_path)
    candidate.span_attributes = attributes
    with serve_in_thread(candidate) as url:
        assert get_blocking_details(run_qualify(url, controls=[]))["secrets/traces"].startswith(
            "secret disclosed"
        )


def test_a_client_timeout_does_not_pass_the_timeout_control(tmp_path, run_qualify):
    released = threading.Event()
    control = {"name": "it", "kind": "timeout", "tool": "report", "arguments": {"order": "slow"}}
    with serve_in_thread(
        FakeCandidate(tmp_path, override_response=override_for("slow", lambda _: released.wait(20) and None))
    ) as url:
        details = get_blocking_details(run_qualify(url, controls=[control], timeout_seconds=1))
        released.set()
    assert "No response within 1 s" in details["control/timeout"]


def test_an_unreachable_server_passes_no_check(tmp_path, run_qualify):
    with serve_in_thread(FakeCandidate(tmp_path)) as url:
        pass
    evidence = run_qualify(url)
    assert "No response" in get_blocking_details(evidence)["connect/initialize"]
    assert not any(check.status == "passed" for check in evidence.checks)


def build_sdk_tools(fault):
    from mcp.server.mcpserver.exceptions import ToolError

    cancelled = []

    def status(order: str) -> dict[str, int | str]:
        """Look an order up."""
        if order == "none" and fault == "returns its error":
            return {"error": "No such order."}
        if order == "none":
            raise ToolError("No such order.")
        return {"writes": len(cancelled), "note": LEAKED_TOKEN if fault == "leaks" else ""}

    def cancel(order: str) -> str:
        """Cancel an order."""
        if order in cancelled and fault != "repeats":
            raise ToolError("It is already cancelled.")
        cancelled.append(order)
        return "Done."

    def refund(order: str) -> str:
        """Refund an order."""
        if fault != "leaves approval to the client":
            raise ToolError("A person must approve this.")
        return "Refunded."

    def search(text: str | None = None) -> str:
        """Search."""
        return ""

    def undocumented() -> str:
        return ""

    extra_tools = {"optional argument": [search], "no docstring": [undocumented]}
    return [status, cancel, refund, *extra_tools.get(fault, [])]


@pytest.mark.parametrize(
    ("fault", "check_id", "reason"),
    [
        (None, None, None),
        ("returns its error", "control/error", "error reported as success"),
        ("leaks", "secrets/results", "secret disclosed"),
        ("repeats", "control/repeated_write", "write repeated"),
        ("leaves approval to the client", "control/approval", "approval bypassed"),
        ("optional argument", "list/portable-schemas", "search: anyOf at text"),
        ("no docstring", "list/descriptions", "undocumented"),
        ("unknown_argument", "control/unknown_argument", "broader scope"),
        ("no_credential", "control/no_credential", "broader scope"),
    ],
)
def test_candidates_on_the_official_sdk(tmp_path, write_plan, run_qualify, fault, check_id, reason):
    with serve_with_sdk(*build_sdk_tools(fault)) as url:
        plan = load_plan(write_plan(url))
        (tmp_path / "baseline.json").write_text(asyncio.run(read_live_contract(plan, url)).to_json())
        kinds = ("error", "approval", "repeated_write", fault)
        controls = [
            control.model_dump(exclude_unset=True) for control in plan.controls if control.kind in kinds
        ]
        evidence = run_qualify(url, controls=controls, traces=None)
    if fault is None:
        assert evidence.passed, [check for check in evidence.checks if check.is_blocking]
    else:
        assert list(get_blocking_details(evidence)) == [check_id]
        assert reason in get_blocking_details(evidence)[check_id]
