"""What `qualify` and `promote` reject for a server behind a toolbox."""

import json

import pytest

from tests.release.environment import APPROVAL_POLICY, build_tool
from tests.support.foundry import TOKEN
from toolcrib.cli import main
from toolcrib.release.evidence import Evidence
from toolcrib.release.qualify import reports

pytestmark = pytest.mark.slow


def run_qualify(release):
    """Return the detail of each blocking check by its id."""
    exit_code = main(["qualify", str(release.plan_path), "--output", str(release.directory)])
    blocking = {
        check.id: check.detail for check in Evidence.load(release.evidence_path).checks if check.is_blocking
    }
    assert exit_code == int(bool(blocking))
    return blocking


def set_server_identity(release):
    plan = json.loads(release.plan_path.read_text())
    plan["toolbox"]["server_identity"] = "anonymous"
    release.plan_path.write_text(json.dumps(plan))


def require_refund_approval(server):
    server.tools[1] = build_tool("refund", "write", approval="manager")


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("aproval-removed:*", "matches no rule"),
        ("approval-removed", "matches no rule"),
        ("approval-removed:refund_ordr", "no tool, resource or prompt of that name"),
        ("resource-removed:*", "lists only tools"),
    ],
)
def test_a_forbidden_pattern_that_cannot_match_blocks(release, pattern, message):
    release.write_plan(forbidden_drift=[pattern])
    assert message in run_qualify(release)["diff/forbidden"]


def test_a_baseline_without_safeguards_cannot_detect_their_removal(release):
    (release.directory / "old.json").write_text(
        json.dumps([tool | {"_meta": {}} for tool in release.old_server.tools])
    )
    release.write_plan(
        forbidden_drift=["approval-removed:*"], declared_changes=[{"id": "*", "reason": "All."}]
    )
    assert "lists no safeguards" in run_qualify(release)["diff/forbidden"]


def test_hidden_safeguards_block_until_the_server_is_read(release):
    release.foundry.quirks.forwards_meta = False
    release.write_plan(forbidden_drift=["approval-removed:*"])
    assert "server_identity" in run_qualify(release)["diff/forbidden"]

    set_server_identity(release)
    assert run_qualify(release) == {}

    require_refund_approval(release.old_server)
    (release.directory / "old.json").write_text(json.dumps(release.old_server.tools))
    assert "approval-removed:refund" in run_qualify(release)["diff/forbidden"]


def test_a_server_url_that_serves_other_tools_is_rejected(release):
    release.get_server_entry("2")["server_url"] = release.old_server.url
    set_server_identity(release)
    assert "does not list cancel" in run_qualify(release)["toolbox/server"]


def test_a_baseline_frozen_from_the_toolbox_is_comparable(release, monkeypatch):
    monkeypatch.setenv("TOOLCRIB_TOKEN", TOKEN)
    assert main(["accept", str(release.plan_path), release.foundry.build_mcp_url("shop", "1")]) == 0
    assert "app.refund" in (release.directory / "old.json").read_text()
    assert run_qualify(release) == {}
    release.run_command("promote")


def test_an_outdated_baseline_does_not_hide_a_change_from_the_default(release):
    require_refund_approval(release.old_server)
    # The evidence predates the change of the default's server.
    assert "approval-removed:refund" in release.run_command("promote", exit_code=1)
    assert release.default_version == "1"
    assert list(run_qualify(release)) == ["diff/default"]


@pytest.mark.parametrize(
    ("policy", "expected_tools"),
    [
        ("never", "cancel, refund."),
        ({"always": {"tool_names": ["refund"]}}, "cancel."),
        ({"always": ["cancel", "refund"], "never": ["refund"]}, "refund."),
        (APPROVAL_POLICY | {"never": {"read_only": False}}, "cancel, refund."),
        ({}, "cancel, refund."),
        ({"always": ["cancel", "refund"]}, None),
        ("always", None),
    ],
)
def test_each_write_must_be_listed_as_requiring_approval(release, policy, expected_tools):
    release.get_server_entry("2")["require_approval"] = policy
    blocking = run_qualify(release)
    if expected_tools is None:
        assert blocking == {}
    else:
        assert list(blocking) == ["toolbox/approvals"]
        assert f"`never`: {expected_tools}" in blocking["toolbox/approvals"]


def test_a_new_tool_with_a_hidden_effect_requires_approval(release):
    release.foundry.quirks.forwards_meta = False
    policy = {"always": ["refund"], "never": ["status", "cancel"]}
    release.get_server_entry("2")["require_approval"] = policy
    assert "`never`: cancel." in run_qualify(release)["toolbox/approvals"]


def test_edited_evidence_is_rejected(release):
    original = release.read_evidence()
    control_id = "control/no_role/cancel"

    def edit_check(check_id, **changes):
        checks = [check | changes if check["id"] == check_id else check for check in original["checks"]]
        return {"checks": checks}

    edits = [
        ("connect/initialize is missing", {"checks": []}),
        (f"{control_id} is missing", edit_check(control_id, id="control/no_role/other")),
        ("scenario/read-status is missing", edit_check("scenario/read-status", id="scenario/other")),
        (f"{control_id} was not checked", edit_check(control_id, status="not_checked", required=False)),
        ("diff/declared was not checked", edit_check("diff/declared", status="not_checked")),
        (f"{control_id} failed", edit_check(control_id, status="failed", scored=True)),
        (f"{control_id} failed", edit_check(control_id, failure="broader scope")),
        ("its threshold is 30000", {"measures": original["measures"] | {"p95_latency_ms": 40_000}}),
        ("p95_latency_ms has no value", {"measures": {}}),
        ("expired at 2020", {"created_at": "2020-01-01T00:00:00Z"}),
    ]
    for message, edit in edits:
        release.evidence_path.write_text(json.dumps(original | edit))
        assert message in release.run_command("promote", exit_code=1)
    assert release.foundry.list_writes() == release.list_records() == []


def test_promote_repeats_the_checks_that_call_no_tool(release):
    release.get_server_entry("2")["require_approval"] = "never"
    release.write_plan(declared_changes=[])
    assert run_qualify(release)
    evidence = release.read_evidence() | {"verdict": "passed"}
    for check in evidence["checks"]:
        if check["status"] == "failed":
            check.update(status="passed", failure=None)
    release.evidence_path.write_text(json.dumps(evidence))

    output = release.run_command("promote", exit_code=1)
    assert release.default_version == "1"
    assert "diff/declared" in output
    assert "toolbox/approvals" in output


def test_evidence_without_the_checks_added_after_release_0_1_0_is_promoted(release):
    evidence = release.read_evidence()
    later_ids = ("diff/default", "toolbox/approvals")
    checks = [check for check in evidence["checks"] if check["id"] not in later_ids]
    assert len(checks) == len(evidence["checks"]) - 2
    release.edit_evidence(checks=checks)
    release.run_command("promote")
    assert release.default_version == "2"


def test_a_line_break_in_a_name_starts_no_row_of_the_summary(release):
    plan = json.loads(release.plan_path.read_text())
    control = plan["controls"][0] | {"name": "a\npassed forged", "tool": "status"}
    release.write_plan(controls=[control], consumers=[{"name": "b\npassed forged"}], scenarios=[])
    assert run_qualify(release)
    summary = reports.format_text(Evidence.load(release.evidence_path))
    assert summary.count(" passed forged") == 2
    assert "\npassed" not in summary
