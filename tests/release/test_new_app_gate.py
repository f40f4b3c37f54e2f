"""The release gate of an app as `toolcrib new` creates it."""

import json
import re
import shutil
import subprocess
from zipfile import ZipFile

import pytest

from tests.support import ROOT, build_python_command
from tests.support.faulty import FakeCandidate, serve_in_thread
from tests.support.issuer import Issuer
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.cli.scaffold import template
from toolcrib.release.evidence import Evidence

pytestmark = pytest.mark.slow

RAW_TOOLS = """
@app.mcp_tool_trigger(arg_name="context", tool_name="read_blob", description="Reads.", tool_properties="[]")
@app.blob_input(arg_name="file", path="notes/a.txt", connection="AzureWebJobsStorage")
def read_blob(file: str, context) -> str:
    return file


@app.blob_output(arg_name="file", path="notes/a.txt", connection="AzureWebJobsStorage")
@app.mcp_tool_trigger(arg_name="context", tool_name="save_blob", description="Saves.", tool_properties="[]")
def save_blob(file: func.Out[str], context) -> str:
    return "Saved."
"""
INVALID_TOOL = """
@app.mcp_tool_trigger(arg_name="tool_input", tool_name="broken", description="Fails.", tool_properties="[]")
def broken(tool_input) -> str:
    return ""
"""


def create_app(tmp_path, *options):
    assert main(["new", str(tmp_path / "app"), *options]) == 0
    return tmp_path / "app"


def run_toolcrib(app, *arguments):
    command = build_python_command("-m", "toolcrib", *arguments)
    return subprocess.run(command, cwd=app, capture_output=True, text=True, timeout=60)


def run_qualify(app, server, monkeypatch):
    """Return the detail of each blocking check by its id."""
    monkeypatch.setenv("CANDIDATE_URL", server.url)
    exit_code = main(["qualify", str(app / "release/plan.yaml"), "--output", str(app / "evidence")])
    checks = Evidence.load(app / "evidence/evidence.json").checks
    blocking = {check.id: check.detail for check in checks if check.is_blocking}
    assert exit_code == int(bool(blocking))
    return blocking


def test_freezing_a_removed_approval_does_not_change_the_baseline(tmp_path, monkeypatch):
    app = create_app(tmp_path)
    source = app / "tools/orders/__init__.py"
    text, count = re.subn(r"(?m)^    approval=.*,\n", "", source.read_text())
    assert count == 1
    source.write_text(text)
    assert run_toolcrib(app, "freeze").returncode == 0

    with serve(app, "--dev") as server:
        assert "approval-removed:refund_order" in run_qualify(app, server, monkeypatch)["diff/forbidden"]

        process = run_toolcrib(app, "accept", "release/plan.yaml")
        assert process.returncode == 1
        assert "approval-removed:refund_order" in process.stderr
        assert "diff/forbidden" in run_qualify(app, server, monkeypatch)

        assert run_toolcrib(app, "accept", "release/plan.yaml", "--force").returncode == 0
        assert "diff/forbidden" not in run_qualify(app, server, monkeypatch)


@pytest.mark.parametrize("command", ["qualify", "accept"])
@pytest.mark.parametrize("baseline", ["../schemas/contract.json", "..\\schemas\\.\\contract.json"])
def test_the_file_that_freeze_overwrites_is_rejected_as_a_baseline(
    tmp_path, monkeypatch, capsys, command, baseline
):
    monkeypatch.chdir(create_app(tmp_path, "--minimal"))
    plan = tmp_path / "app/release/plan.yaml"
    plan.write_text(plan.read_text().replace("baseline: baseline.json", f"baseline: {baseline}"))
    with serve_in_thread(FakeCandidate(tmp_path)) as url:
        monkeypatch.setenv("CANDIDATE_URL", url)
        assert main([command, str(plan)]) == 2
    assert "baseline: baseline.json" in capsys.readouterr().err


def test_the_plan_sends_the_entra_token_and_needs_the_role_of_its_approval_control(tmp_path, monkeypatch):
    app = create_app(tmp_path)
    contract = json.loads((app / "schemas/contract.json").read_text())
    roles = {role for tool in contract["tools"] for role in tool["_meta"]["toolcrib"].get("roles", ())}
    with Issuer() as issuer, serve(app, env=issuer.get_environment()) as server:
        token = issuer.issue_access_token(roles=sorted(roles))
        monkeypatch.setenv("TOOLCRIB_TOKEN", token)
        assert run_qualify(app, server, monkeypatch) == {}
        assert token not in (app / "evidence/evidence.json").read_text()

        monkeypatch.setenv(
            "TOOLCRIB_TOKEN", issuer.issue_access_token(roles=sorted(roles - {"orders.write"}))
        )
        blocking = run_qualify(app, server, monkeypatch)
    assert "Give it the tool's role" in blocking["control/approval/A refund waits for a person"]


def test_freeze_includes_tools_with_bindings_that_the_local_host_lacks(tmp_path):
    app = create_app(tmp_path, "--minimal")
    script, contract = app / "function_app.py", app / "schemas/contract.json"
    script.write_text(script.read_text() + RAW_TOOLS)
    assert run_toolcrib(app, "freeze").returncode == 0
    frozen = contract.read_text()
    assert [tool["name"] for tool in json.loads(frozen)["tools"]] == ["read_blob", "save_blob", "whoami"]

    script.write_text(script.read_text() + INVALID_TOOL)
    process = run_toolcrib(app, "freeze")
    assert process.returncode == 2
    assert "cannot load the functions broken" in process.stderr
    assert contract.read_text() == frozen


def test_local_files_are_excluded_from_a_new_app_and_its_wheel(tmp_path, monkeypatch):
    checkout = tmp_path / "checkout"
    for name, path in template.find_files(ROOT, template.FULL_PATTERNS).items():
        (checkout / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, checkout / name)
    local_names = [
        *("local.settings.prod.json", "local.settings.json.bak", "Local.Settings.JSON", "prod.env"),
        *("Copy of local.settings.json", "state.sqlite3", "client.PFX", "server.pem", "main.bicep.orig"),
    ]
    secret = b"the builder's" + b" own secret"
    for directory in (".", "tools", "infra"):
        for name in local_names:
            (checkout / directory / name).write_bytes(secret)
    monkeypatch.setattr(template, "get_root", lambda: checkout)

    app = create_app(tmp_path)

    files = {path: path.read_bytes() for path in app.rglob("*") if path.is_file()}
    with ZipFile(next(app.glob("vendor/*.whl"))) as wheel:
        files |= {name: wheel.read(name) for name in wheel.namelist()}
    assert [name for name, content in files.items() if secret in content] == []
    assert {app / "local.settings.sample.json", "toolcrib/app-template/tools/identity.py"} <= files.keys()
