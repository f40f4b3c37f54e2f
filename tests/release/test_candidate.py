"""`toolcrib candidate`."""

import json

import pytest

from tests.release.environment import APPROVAL_POLICY, UPDATE_ROUTE, build_tool
from tests.support.foundry import build_mcp_tool, build_responder, close_connection
from toolcrib.protocol.contract import Contract
from toolcrib.release.toolbox_contract import build_approval_lists

pytestmark = pytest.mark.slow

CREATE_ROUTE = "POST /toolboxes/shop/versions"


def test_a_candidate_copies_the_default_and_is_not_promoted(release):
    inherited_fields = {
        "policies": {"rai_config": {"rai_policy_name": "strict"}},
        "skills": [{"type": "skill_reference", "name": "a"}],
    }
    entry = build_mcp_tool("app", release.old_server.url, headers={"x-functions-key": "old key"})
    release.foundry.add_version("unpinned", entry, {"type": "web_search", "name": "web"}, **inherited_fields)
    release.write_plan(name="unpinned", version="${NOT_SET}")

    release.run_candidate("--dry-run")
    assert release.foundry.list_writes() == []
    assert release.run_candidate("--json") == {"version": "2", "default": "1", "created": True}
    assert release.run_candidate("--json") == {"version": "2", "default": "1", "created": False}

    assert release.foundry.get_default("unpinned") == "1"  # Unless pinned, it follows the latest version.
    definition = release.foundry.get_versions("unpinned")["2"]
    assert definition["tools"][0] == build_mcp_tool(
        "app",
        release.new_server.url,
        APPROVAL_POLICY,
        project_connection_id="new",
        allowed_tools=["cancel", "refund", "status"],
    )
    assert definition["tools"][1]["name"] == "web"
    assert inherited_fields.items() <= definition.items()


def test_a_first_version_is_reported_as_live_and_is_pinned(release):
    release.write_plan(name="first")
    assert "live before it is qualified" in release.run_candidate()
    release.foundry.add_version("first")
    assert release.foundry.get_default("first") == "1"


@pytest.mark.parametrize("applied", [True, False])
@pytest.mark.parametrize("responder", [close_connection, build_responder(status=500)])
def test_a_lost_response_creates_no_duplicate(release, responder, applied):
    release.foundry.intercept_route(CREATE_ROUTE, responder, applied=applied)
    release.run_candidate(exit_code=0 if applied else 1)
    release.run_candidate()
    assert list(release.foundry.get_versions("shop")) == ["1", "2", "3"]


def test_nothing_is_created_unless_pinning_the_default_is_acknowledged(release):
    release.foundry.intercept_route(UPDATE_ROUTE, close_connection)
    release.run_candidate(exit_code=1)
    assert list(release.foundry.get_versions("shop")) == ["1", "2"]


def test_a_default_that_changes_automatically_is_restored(release):
    release.foundry.add_hook(CREATE_ROUTE, lambda: release.foundry.set_default("shop", "3"), applied=True)
    assert "automatically" in release.run_candidate(exit_code=1)
    assert release.default_version == "1"


def test_a_connection_to_another_server_and_a_key_in_the_url_are_rejected(release):
    assert f"targets {release.old_server.url}" in release.run_candidate(connection="old", exit_code=1)
    url = f"{release.new_server.url}?code=hunter2"
    assert "hunter2" not in release.run_command("candidate", url, exit_code=2)
    assert release.foundry.list_writes() == []


def test_generated_allowed_tools_follow_the_contract(release):
    release.run_candidate()
    release.foundry.set_default("shop", "3")
    (release.directory / "new.json").write_text(json.dumps([*release.new_server.tools, build_tool("track")]))
    release.run_candidate()
    assert release.get_server_entry("3")["allowed_tools"] == ["cancel", "refund", "status"]
    assert release.get_server_entry("4")["allowed_tools"] == ["cancel", "refund", "status", "track"]


def test_custom_allowed_tools_are_not_widened(release):
    entry = build_mcp_tool("app", release.old_server.url, allowed_tools=["status"])
    release.foundry.set_default("shop", release.foundry.add_version("shop", entry))
    release.run_candidate()
    assert release.get_server_entry("4")["allowed_tools"] == ["status"]


def test_only_a_known_read_is_exempt_from_approval():
    tools = [
        {"name": "annotated", "annotations": {"readOnlyHint": True}},
        {"name": "unannotated"},
        build_tool("idempotent", "idempotent"),
        build_tool("sensitive", "read", approval="manager"),
    ]
    approval_lists = build_approval_lists(Contract.from_listing({"tools": tools}))
    assert approval_lists["never"] == {"tool_names": ["annotated"]}
