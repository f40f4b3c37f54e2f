"""`toolcrib promote` and `toolcrib rollback`."""

import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.release.environment import UPDATE_ROUTE, build_tool
from tests.support import build_python_command
from tests.support.foundry import build_responder, close_connection
from toolcrib.cli import main
from toolcrib.storage.sqlite import SqliteStore
from toolcrib.storage.store import StoreError

pytestmark = pytest.mark.slow

DEFAULT_MCP_ROUTE = "POST /toolboxes/shop/mcp"


def fail_canary_after_switch(release):
    release.new_server.get_status = lambda: "shipped" if release.default_version == "1" else "lost"


def test_the_record_is_written_before_the_default_changes(release):
    records = []
    release.foundry.add_hook(UPDATE_ROUTE, lambda: records.extend(release.list_records()))
    output = release.run_command("promote", "--json")

    (record,) = records
    assert record.state == "promoting"
    assert (record.old.version, record.new.version) == ("1", "2")
    assert record.new.contract_digest == release.read_evidence()["contract_digest"]
    assert record.old.contract_digest not in (None, record.new.contract_digest)
    assert output["record"]["steps"][-1]["at"].endswith("Z")

    assert "already the default" in release.run_command("promote")
    assert len(release.foundry.list_writes()) == 1
    assert release.default_version == "2"
    assert release.list_states() == ["promoted"]


def test_a_dry_run_changes_nothing_and_calls_no_tool(release):
    release.new_server.calls.clear()
    assert "from version 1 to 2" in release.run_command("promote", "--dry-run")
    assert release.foundry.list_writes() == release.new_server.calls == release.list_records() == []


PROMOTION_FAULTS_BY_MESSAGE = {
    "qualification that failed": lambda release: release.edit_evidence(verdict="failed"),
    "expired at 2020": lambda release: release.edit_evidence(expires_at="2020-01-01T00:00:00Z"),
    "is for version 3": lambda release: release.edit_evidence(version="3"),
    "not for this toolbox": lambda release: release.write_plan(name="other"),
    "The plan, or a variable": lambda release: release.write_plan(controls=[]),
    "behind version 2 has changed": lambda release: release.new_server.tools.append(build_tool("erase")),
    "A connection": lambda release: release.foundry.add_connection("new", release.new_server.url, "OAuth2"),
    "policy": lambda release: release.foundry.get_versions("shop")["2"].update(policies={"rai_config": {}}),
    "is version 2, and the plan expects 1": lambda release: release.foundry.set_default("shop", "2"),
    "scenario/read-status": lambda release: setattr(release.new_server, "get_status", lambda: "lost"),
    "deployed over it": lambda release: setattr(release.old_server, "tools", release.new_server.tools),
    "Cannot list the tools of version 1": lambda release: release.old_server.tools.clear(),
}


@pytest.mark.parametrize("message", PROMOTION_FAULTS_BY_MESSAGE)
def test_a_rejected_promotion_reports_the_reason_and_changes_nothing(release, message):
    PROMOTION_FAULTS_BY_MESSAGE[message](release)
    assert message in release.run_command("promote", exit_code=1)
    assert release.foundry.list_writes() == release.list_records() == []


def test_invalid_input_exits_with_code_2(release, monkeypatch, capsys):
    monkeypatch.setenv("CI", "true")
    assert main(["promote", str(release.plan_path)]) == 2
    assert "--state azure" in capsys.readouterr().err

    candidate = {"url": release.new_server.url, "version": "2"}
    faults_by_message = {
        "Set that variable": lambda: monkeypatch.delenv("FOUNDRY_TOKEN"),
        "not usable evidence": lambda: release.evidence_path.write_text("{"),
        "`rollback_target` must be": lambda: release.write_plan(rollback_target="7"),
        "`latest` can change": lambda: release.write_plan(version="Latest"),
        "has no `toolbox`": lambda: release.write_plan(toolbox=None, candidate=candidate),
    }
    for message, inject_fault in faults_by_message.items():
        inject_fault()
        assert message in release.run_command("promote", exit_code=2)
    assert release.foundry.list_writes() == []


def test_slow_propagation_is_awaited_until_the_timeout(release):
    quirks = release.foundry.quirks
    quirks.stale_list_count = 2
    release.run_command("promote", "--wait", "30")
    release.run_command("rollback", "--wait", "30")

    release.edit_evidence(created_at="2100-01-01T00:00:00Z")
    quirks.stale_list_count = 1000
    release.foundry.add_hook(UPDATE_ROUTE, lambda: setattr(quirks, "stale_list_count", 0), applied=True)
    assert "still do not get version 2" in release.run_command("promote", "--wait", "0.2", exit_code=1)
    assert release.default_version == "1"


def test_a_failure_after_the_switch_is_rolled_back_and_requires_new_evidence(release):
    fail_canary_after_switch(release)
    output = release.run_command("promote", exit_code=1)
    for expected in ("scenario/read-status", "It was rolled back", "pilot"):
        assert expected in output
    assert release.default_version == "1"
    assert release.list_states() == ["rolled_back"]
    assert "rolled back after this evidence" in release.run_command("promote", exit_code=1)


def test_a_store_outage_does_not_block_the_automatic_rollback(release, monkeypatch):
    async def fail_commit(*_):
        raise StoreError("The store is unavailable.")

    fail_canary_after_switch(release)
    release.foundry.add_hook(UPDATE_ROUTE, lambda: monkeypatch.setattr(SqliteStore, "commit", fail_commit))
    assert "The store is unavailable" in release.run_command("promote", exit_code=1)
    assert release.default_version == "1"


def test_a_failed_automatic_rollback_is_reported_and_can_be_resumed(release):
    fail_canary_after_switch(release)
    release.foundry.intercept_route(UPDATE_ROUTE, build_responder(status=503), skip_count=1)
    assert "did not finish" in release.run_command("promote", exit_code=1)
    assert release.default_version == "2"
    assert release.list_states() == ["rolling_back"]
    release.run_command("rollback")
    assert release.default_version == "1"


@pytest.mark.parametrize("responder", [close_connection, build_responder(status=500)])
def test_an_update_whose_response_is_lost_is_detected_and_not_resent(release, responder):
    release.foundry.intercept_route(UPDATE_ROUTE, responder, applied=True)
    release.run_command("promote")
    assert release.default_version == "2"
    assert len(release.foundry.list_writes()) == 1


@pytest.mark.parametrize(
    ("responder", "expected_state"),
    [(close_connection, "rolled_back"), (build_responder(status=403), "abandoned")],
)
def test_an_update_that_was_not_applied_keeps_the_old_default(release, responder, expected_state):
    release.foundry.intercept_route(UPDATE_ROUTE, responder)
    release.run_command("promote", exit_code=1)
    assert release.default_version == "1"
    assert release.list_states() == [expected_state]


def test_a_concurrent_change_of_the_default_is_not_overwritten(release):
    other_version = release.foundry.add_version("shop", release.get_server_entry("2"))
    release.foundry.add_hook(DEFAULT_MCP_ROUTE, lambda: release.foundry.set_default("shop", other_version))
    assert "Someone else" in release.run_command("promote", exit_code=1)
    assert release.default_version == other_version
    assert release.list_states() == ["abandoned"]


@pytest.mark.parametrize(
    ("route", "options", "expected_default", "expected_states"),
    [
        ("POST /toolboxes/shop/versions/2/mcp", {}, "1", []),
        (UPDATE_ROUTE, {}, "1", ["promoting"]),
        (UPDATE_ROUTE, {"applied": True}, "2", ["promoting"]),
        (DEFAULT_MCP_ROUTE, {"skip_count": 3}, "2", ["promoting"]),
        (UPDATE_ROUTE, {"skip_count": 1}, "2", ["rolling_back"]),
    ],
)
def test_a_killed_promotion_can_be_resumed_or_rolled_back(
    release, route, options, expected_default, expected_states
):
    is_rolling_back = expected_states == ["rolling_back"]
    if is_rolling_back:
        fail_canary_after_switch(release)
    release.foundry.intercept_route(route, lambda _: process.kill(), **options)
    process = subprocess.Popen(build_python_command("-m", "toolcrib", *release.build_argv("promote")))
    assert process.wait(60) != 0
    assert release.default_version == expected_default
    assert release.list_states() == expected_states
    assert "--break-lock" in release.run_command("promote", exit_code=1)
    backup_path = release.directory / "backup.db"
    with (
        closing(sqlite3.connect(release.state_path)) as source,
        closing(sqlite3.connect(backup_path)) as target,
    ):
        source.backup(target)

    if is_rolling_back:
        assert "toolcrib rollback" in release.run_command("promote", "--break-lock", exit_code=1)
    else:
        release.run_command("promote", "--break-lock")
        assert release.default_version == "2"
        assert release.list_states() == ["promoted"]

    release.state_path = backup_path
    release.foundry.set_default("shop", expected_default)
    release.run_command("rollback", "--break-lock", exit_code=0 if expected_states else 1)
    assert release.default_version == "1"
    assert release.list_states() == ["rolled_back"] * len(expected_states)


def test_rollback_restores_and_verifies_the_old_version_and_lists_pinned_consumers(release):
    release.run_command("promote")
    release.write_plan(version="${NOT_SET}", expected_default="${NOT_SET}")
    release.run_command("rollback", "--dry-run")
    assert release.default_version == "2"
    assert release.old_server.calls == []

    assert release.run_command("rollback", "--json")["pinned_consumers"] == ["pilot"]
    assert release.default_version == "1"
    assert release.old_server.calls == ["refund"]  # The other critical control is for a tool of version 2.

    release.run_command("rollback")
    assert release.default_version == "1"
    assert len(release.foundry.list_writes()) == 2


ROLLBACK_FAULTS_BY_MESSAGE = {
    "behind version 1 has changed": lambda release: release.old_server.tools.append(build_tool("erase")),
    "A connection": lambda release: release.foundry.add_connection("old", release.new_server.url),
    "Cannot list the tools": lambda release: release.old_server.tools.clear(),
    "control/no_role/refund": lambda release: setattr(release.old_server, "enforces_roles", False),
}


@pytest.mark.parametrize("message", ROLLBACK_FAULTS_BY_MESSAGE)
def test_an_old_version_that_fails_verification_is_restored_only_with_force(release, message):
    release.run_command("promote")
    ROLLBACK_FAULTS_BY_MESSAGE[message](release)
    assert message in release.run_command("rollback", exit_code=1)
    assert release.default_version == "2"
    assert "unverified" in release.run_command("rollback", "--force", exit_code=1)
    assert release.default_version == "1"


def test_a_promotion_without_a_rollback_snapshot_is_not_rolled_back(release):
    release.old_server.tools = release.new_server.tools
    release.run_command("promote", "--no-way-back")
    assert "had already changed" in release.run_command("rollback", exit_code=1)
    assert release.default_version == "2"


def test_rolling_back_an_earlier_promotion_requires_the_from_option(release):
    assert "--state" in release.run_command("rollback", exit_code=1)
    release.run_command("promote")
    release.foundry.add_version("shop", release.get_server_entry("2"))
    release.write_plan(version="3", expected_default="2")
    release.write_evidence()
    release.run_command("promote")

    release.run_command("rollback", "--from", "2", exit_code=1)
    assert release.default_version == "3"
    for _ in range(2):
        release.run_command("rollback")
        assert release.default_version == "2"
    release.run_command("rollback", "--from", "2")
    assert release.default_version == "1"
