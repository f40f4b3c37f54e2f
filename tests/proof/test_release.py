"""Runs the CLI from candidate to rollback, with Foundry's SDK, a fake Foundry and two versions of the app."""

import asyncio
import json
from contextlib import ExitStack

import pytest
import yaml

from tests.support import ROOT
from tests.support.deployment import copy_deployed_files
from tests.support.foundry import TOKEN, serve_foundry
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.protocol.client import connect

KEYS = {"v1": "key-of-the-first-app", "v2": "key-of-the-second-app"}
NEW_TOOL_SOURCE = '''

@suite.tool(effect="read")
async def get_return_window() -> int:
    """Return how many days a customer has to send an order back."""
    return 30
'''


@pytest.fixture(scope="module")
def app_urls(tmp_path_factory):
    with ExitStack() as stack:
        urls = {}
        for name, key in KEYS.items():
            app_directory = copy_deployed_files(tmp_path_factory.mktemp(name) / "app")
            if name == "v2":
                with (app_directory / "tools/orders/__init__.py").open("a", encoding="utf-8") as source:
                    source.write(NEW_TOOL_SOURCE)
            environment = {"TOOLCRIB_KEY_ROLES": "orders.write"}
            urls[name] = stack.enter_context(serve(app_directory, "--key", key, env=environment)).url
        yield urls


def write_plan(path, foundry):
    """Write the app's default plan to `path`, with a toolbox as its target."""
    plan = yaml.safe_load((ROOT / "release/plan.yaml").read_text(encoding="utf-8"))
    for field in ("candidate", "rollback_target"):
        del plan[field]
    plan["identities"] = {"server": {"env": "SERVER_KEY", "header": "x-functions-key"}}
    plan["toolbox"] = {
        "project_endpoint": foundry.endpoint,
        "name": "shop",
        "server_label": "shop",
        "credential": {"env": "FOUNDRY_TOKEN"},
        "server_identity": "server",
        "version": "${CANDIDATE_VERSION}",
        "expected_default": "${DEFAULT_VERSION}",
    }
    plan["baseline"] = "baseline.json"
    plan["declared_changes"] = [{"id": "tool-added:get_return_window", "reason": "Customers ask."}]
    plan["consumers"].append({"name": "Returns pilot", "follows": "2"})
    path.write_text(yaml.safe_dump(plan), encoding="utf-8")


def is_new_tool_listed(foundry):
    async def list_tool_names():
        async with connect(foundry.build_mcp_url("shop"), {"Authorization": f"Bearer {TOKEN}"}) as client:
            return [tool["name"] for tool in await client.list_all("tools")]

    names = asyncio.run(list_tool_names())
    assert f"shop{foundry.quirks.separator}refund_order" in names
    return f"shop{foundry.quirks.separator}get_return_window" in names


@pytest.mark.parametrize(
    "quirks",
    [
        {"separator": ".", "follows_latest": False, "sessions": True, "event_stream": True},
        {"separator": "___", "forwards_meta": False, "empty_list_count": 1, "stale_list_count": 2},
    ],
    ids=["documented", "worst_case"],
)
def test_a_release_from_candidate_to_rollback(app_urls, quirks, tmp_path, monkeypatch, capsys):
    def run_command(*arguments, expected_exit_code=0):
        exit_code = main(arguments)
        output = capsys.readouterr()
        assert exit_code == expected_exit_code, output
        assert not any(secret in output.out + output.err for secret in (TOKEN, *KEYS.values()))
        return output.err if expected_exit_code else output.out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOUNDRY_TOKEN", TOKEN)
    monkeypatch.setenv("SERVER_KEY", KEYS["v2"])
    monkeypatch.setenv("TOOLCRIB_STATE", "releases.db")
    with serve_foundry(**quirks) as foundry:
        write_plan(tmp_path / "plan.yaml", foundry)
        run_command("accept", "plan.yaml", app_urls["v1"], "--key", KEYS["v1"])
        for name, url in app_urls.items():
            foundry.add_connection(name, url, headers={"x-functions-key": KEYS[name]})
            candidate = json.loads(
                run_command(
                    "candidate", "plan.yaml", url, "--connection", name, "--key", KEYS[name], "--json"
                )
            )
        assert candidate == {"version": "2", "default": "1", "created": True}
        approvals = foundry.get_versions("shop")["2"]["tools"][0]["require_approval"]
        assert {"cancel_order", "refund_order", "restart_job"} <= set(approvals["always"]["tool_names"])

        monkeypatch.setenv("CANDIDATE_VERSION", candidate["version"])
        monkeypatch.setenv("DEFAULT_VERSION", candidate["default"])
        run_command("qualify", "plan.yaml")
        run_command("promote", "plan.yaml", "--dry-run")
        assert not is_new_tool_listed(foundry)
        assert "Support agent" in run_command("promote", "plan.yaml")
        assert is_new_tool_listed(foundry)

        # Repoint the connection of the old version to the new app.
        monkeypatch.delenv("CANDIDATE_VERSION")
        foundry.add_connection("v1", app_urls["v2"], headers={"x-functions-key": KEYS["v2"]})
        assert "failed verification" in run_command("rollback", "plan.yaml", expected_exit_code=1)
        foundry.add_connection("v1", app_urls["v1"], headers={"x-functions-key": KEYS["v1"]})

        report = run_command("rollback", "plan.yaml")
        assert "Returns pilot" in report
        assert "The critical checks of version 1" in report
        assert not is_new_tool_listed(foundry)
