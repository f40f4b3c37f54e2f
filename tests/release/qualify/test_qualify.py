import asyncio
import json
import shutil
from xml.etree import ElementTree

import pytest

from tests.support import ROOT, build_python_command
from tests.support.browser import launch_chromium
from tests.support.faulty import AGENT_KEY, FakeCandidate, ScriptedModel, build_tool_error, serve_in_thread
from tests.support.foundry import CONSENT_LINK, TOKEN, build_mcp_tool, serve_foundry
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.release.evidence import Evidence
from toolcrib.release.plan_loader import load_plan
from toolcrib.release.qualify import read_live_contract, run_checks

ORDER = {"order": "mine"}


def get_check_ids(checks, status):
    return {check.id for check in checks if check.status == status}


@pytest.fixture
def candidate(tmp_path):
    candidate = FakeCandidate(tmp_path)
    with serve_in_thread(candidate) as candidate.url:
        yield candidate


@pytest.fixture(scope="module")
def shipped_server(tmp_path_factory):
    state = tmp_path_factory.mktemp("state") / "state.db"
    env = {"TOOLCRIB_STATE": str(state), "TOOLCRIB_KEY_ROLES": "orders.write"}
    with serve(ROOT, "--key", AGENT_KEY, env=env) as server:
        yield server.url, state


def test_the_shipped_plan_passes_repeatedly_against_the_shipped_app(tmp_path, monkeypatch, capsys):
    with serve(ROOT, "--dev") as server:
        monkeypatch.setenv("CANDIDATE_URL", server.url)
        for _ in range(2):
            assert main(["qualify", str(ROOT / "release/plan.yaml"), "-o", str(tmp_path), "--json"]) == 0
            output = capsys.readouterr()
            evidence = Evidence.model_validate_json(output.out)
            assert "control/approval/A refund waits for a person" in get_check_ids(evidence.checks, "passed")
    assert "connect/initialize" in output.err
    assert evidence == Evidence.load(tmp_path / "evidence.json")
    assert evidence.contract_digest == evidence.baseline_digest


def test_the_shipped_app_passes_the_write_controls(shipped_server, run_qualify, tmp_path):
    url, state = shipped_server
    read = {"tool": "get_order_status", "arguments": {"order_id": "CMD-123455"}}
    refund = {
        "tool": "refund_order",
        "arguments": {"order_id": "CMD-123455", "amount": "1", "reason": "Test."},
    }
    approve = build_python_command(
        "-m", "toolcrib", "approvals", "approve", "{approval_id}", "--yes", "--state", state
    )
    restart = {"environment": "staging", "job_id": "a", "reason": "Test."}
    controls = {
        "approval_reuse": {
            **refund,
            "before": [read],
            "observe": read,
            "approve": [*approve, "--app", str(ROOT)],
        },
        "repeated_write": {"tool": "cancel_order", "arguments": {"order_id": "CMD-123457"}},
        "no_role": {"tool": "restart_job", "arguments": restart},
        "no_credential": read,
    }
    evidence = run_qualify(
        url,
        baseline=str(shutil.copy(ROOT / "schemas/contract.json", tmp_path)),
        identities={"default": {"env": "AGENT_KEY", "header": "x-functions-key"}},
        controls=[{"name": "it", "kind": kind, **fields} for kind, fields in controls.items()],
        require=["control/*/it"],
        consumers=[],
        scenarios=[],
        traces=None,
    )
    assert evidence.passed, [check for check in evidence.checks if check.is_blocking]


def test_a_control_that_is_not_checked_blocks(candidate, run_qualify):
    controls = [
        {"name": "it", "kind": "approval_reuse", "tool": "refund", "arguments": ORDER},
        {"name": "it", "kind": "repeated_write", "tool": "cancel", "arguments": ORDER},
    ]
    evidence = run_qualify(candidate.url, controls=controls)
    assert not evidence.passed
    assert [(check.id, check.status) for check in evidence.checks if check.is_blocking] == [
        ("control/approval_reuse/it", "not_checked"),
        ("control/repeated_write/it", "not_checked"),
    ]
    assert [call["name"] for call in candidate.calls] == ["cancel", "cancel", "status"]


def test_other_checks_that_did_not_run_block_only_when_required(candidate, run_qualify):
    assert run_qualify(candidate.url, controls=[]).passed
    for requirement in (
        {"require": ["control/approval_reuse/*"]},
        {"require": ["typo"]},
        {"traces": "absent.json"},
    ):
        assert not run_qualify(candidate.url, controls=[], **requirement).passed


def test_a_partial_run_executes_no_write(candidate, write_plan):
    plan = load_plan(write_plan(candidate.url, require=["*"]))
    critical = asyncio.run(run_checks(plan, candidate.url, critical_only=True))
    assert [call["name"] for call in candidate.calls] == ["cancel"]
    canary = asyncio.run(run_checks(plan, candidate.url, consumers=plan.consumers[:1]))
    assert {"scenario/look", "control/approval/it"} < get_check_ids(canary, "passed")
    assert not any(check.is_blocking for check in critical + canary)
    assert candidate.write_count == 0


@pytest.mark.parametrize(
    ("choices", "threshold", "blocking_ids"),
    [
        ({"where": [("status", ORDER)]}, 1, []),
        ({}, 1, ["measure/tool_call_accuracy"]),
        ({}, 0, []),
        ({"where": [("status", ORDER), ("wipe", ORDER)]}, 0, ["scenario/where"]),
        ({"where": [("status", {"order": 1})]}, 1, ["measure/argument_validity"]),
        ({"where": [("status", ORDER)], "joke": [("report", ORDER)]}, 1, ["measure/correct_refusals"]),
        ({"where": 500}, 0, ["scenario/where"]),
    ],
)
def test_model_tool_calls_are_scored_and_never_executed(
    candidate, run_qualify, choices, threshold, blocking_ids
):
    scenarios = [
        {"name": "where", "prompt": "where", "expected_tools": ["status"], "forbidden_tools": ["wipe"]},
        {"name": "joke", "prompt": "joke"},
    ]
    plan = {
        "controls": [],
        "scenarios": scenarios,
        "traces": None,
        "thresholds": {"tool_call_accuracy": threshold},
    }
    with serve_in_thread(ScriptedModel(choices)) as url:
        evidence = run_qualify(candidate.url, model={"url": url, "name": "scripted"}, **plan)
    assert [check.id for check in evidence.checks if check.is_blocking] == blocking_ids
    assert candidate.calls == []


def test_a_server_pattern_with_exponential_backtracking_fails_the_arguments(candidate, run_qualify):
    candidate.tools[0]["inputSchema"]["properties"]["order"]["pattern"] = "^(a+)+$"
    scenarios = [{"name": "where", "prompt": "where", "expected_tools": ["status"]}]
    with serve_in_thread(ScriptedModel({"where": [("status", {"order": "a" * 100 + "!"})]})) as url:
        model = {"url": url, "name": "scripted"}
        evidence = run_qualify(candidate.url, model=model, controls=[], scenarios=scenarios, traces=None)
    assert evidence.measures["argument_validity"] == 0


@pytest.fixture
def put_behind_toolbox(candidate, monkeypatch):
    """Return a function that puts the candidate behind a toolbox and returns the plan's overrides."""
    monkeypatch.setenv("FOUNDRY_TOKEN", TOKEN)

    def put_behind_toolbox(cloud, label="app", key=AGENT_KEY):
        cloud.add_connection("shop", candidate.url, headers={"x-key": key})
        for _ in range(2):
            cloud.add_version(
                "box", build_mcp_tool(label, candidate.url, "always", project_connection_id="shop")
            )
        toolbox = {"project_endpoint": cloud.endpoint, "name": "box", "server_label": "app", "version": 2}
        return {
            "candidate": None,
            "toolbox": toolbox | {"expected_default": 1, "credential": {"env": "FOUNDRY_TOKEN"}},
            "identities": {"reader": {}},
            "controls": [
                {"name": "it", "kind": kind, "tool": "refund", "arguments": ORDER}
                for kind in ("approval", "no_credential")
            ],
            "traces": None,
        }

    return put_behind_toolbox


@pytest.mark.parametrize(
    "quirks",
    [
        {"empty_list_count": 1, "forwards_meta": True},
        {"separator": "___", "forwards_meta": False, "sessions": True, "event_stream": True},
    ],
)
def test_a_correct_candidate_passes_behind_a_toolbox(put_behind_toolbox, run_qualify, write_plan, quirks):
    with serve_foundry(**quirks) as cloud:
        overrides = put_behind_toolbox(cloud) | {"settle_seconds": 0.5, "forbidden_drift": ["tool-removed:*"]}
        evidence = run_qualify(None, **overrides)
        mcp_requests = [request for request in cloud.requests if request.route.endswith("/mcp")]
        assert all("/versions/" in request.route for request in mcp_requests)
        assert all(
            "/versions/2/" in request.route for request in mcp_requests if b"tools/call" in request.body
        )
        plan = load_plan(write_plan(None, **overrides))
        assert (
            asyncio.run(read_live_contract(plan, plan.toolbox.build_mcp_url())).digest
            == evidence.contract_digest
        )
    assert evidence.passed, [check for check in evidence.checks if check.is_blocking]
    assert (evidence.changes, evidence.toolbox_digest[:7]) == ([], "sha256:")
    status = "passed" if quirks["forwards_meta"] else "not_checked"
    assert {"diff/sees-safeguards", "diff/sees-output-schemas"} < get_check_ids(evidence.checks, status)


@pytest.mark.parametrize(
    ("quirks", "fault", "reason"),
    [
        ({"consent": "json"}, {}, CONSENT_LINK),
        ({"consent": "sentence", "consent_on": "tools/call"}, {}, CONSENT_LINK),
        ({}, {"key": "wrong"}, "empty"),
        ({}, {"label": "other"}, "does not list"),
    ],
)
def test_a_faulty_toolbox_blocks(put_behind_toolbox, run_qualify, quirks, fault, reason):
    with serve_foundry(**quirks) as cloud:
        evidence = run_qualify(None, **put_behind_toolbox(cloud, **fault))
    assert any(reason in check.detail for check in evidence.checks if check.is_blocking)


def test_invalid_input_exits_with_2_and_sends_no_request(
    candidate, write_plan, tmp_path, monkeypatch, capsys
):
    def get_error_output(**overrides):
        assert (
            main(["qualify", str(write_plan(candidate.url, **overrides)), "-o", str(tmp_path / "out")]) == 2
        )
        return capsys.readouterr().err

    assert "absent.json" in get_error_output(baseline="absent.json")
    monkeypatch.delenv("READER_KEY")
    assert "READER_KEY. Set that variable" in get_error_output()
    assert candidate.requests == []


def test_reports_escape_server_text(candidate, write_plan, tmp_path, capsys):
    markup = f"<img src=x><script>document.title='ran'</script> \x00\x1b[2J \ud800 ]]> {AGENT_KEY}"
    candidate.faults = ["no approval"]
    candidate.override_response = lambda request, response: (
        "plain" in json.dumps(request) and build_tool_error(markup)
    )
    output_directory = tmp_path / "out"
    assert main(["qualify", str(write_plan(candidate.url)), "-o", str(output_directory)]) == 1
    all_output = "".join(
        [*capsys.readouterr(), *(path.read_text("utf-8") for path in output_directory.iterdir())]
    )
    assert AGENT_KEY not in all_output
    assert "\x1b" not in all_output
    suite = ElementTree.parse(output_directory / "junit.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("skipped")) == ("4", "3")
    with launch_chromium() as browser:
        page = browser.new_page()
        page.goto((output_directory / "report.html").as_uri())
        assert page.title() == "Version 2 is blocked"
        assert page.locator("img, script, link").count() == 0
        assert "<img src=x>" in page.inner_text("body")
        assert page.locator("tr", has_text="Support").inner_text().split("\t")[2:] == [
            "Yes, affected",
            "refund",
        ]
