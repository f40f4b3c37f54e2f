import getpass
import json
import os
import subprocess
import sys

import pytest

from tests.cli.sample import write_app
from tests.cli.write_tools_app import APP, call_tool, read_executions
from tests.support import build_python_command, run_cli
from tests.support.azurite import run_azurite
from tests.support.server import serve


@pytest.fixture
def server(tmp_path):
    (tmp_path / "local.settings.json").write_text(
        '\ufeff{"Values": {"TOOLCRIB_STATE": "custom.db"}}', "utf-8"
    )
    with serve(write_app(tmp_path, APP)) as server:
        write_app(tmp_path, "raise SystemExit('The commands must not need the code.')")
        yield server


@pytest.fixture
def run_in_app(tmp_path):
    return lambda *arguments: run_cli(*arguments, "--app", tmp_path)


def request_approval(server, **arguments):
    return call_tool(server, "refund_order", order_id="CMD-1", amount=5, **arguments)["details"][
        "approval_id"
    ]


def test_an_administrator_approves_once(server, run_in_app, tmp_path):
    approval_id = request_approval(server)
    [request] = json.loads(run_in_app("approvals", "list", "--json").stdout)
    assert (request["id"], request["arguments"]["amount"]) == (approval_id, 5)
    process = run_in_app("approvals", "approve", approval_id)
    assert process.returncode == 2
    assert "no terminal" in process.stderr
    decision = json.loads(run_in_app("approvals", "approve", approval_id, "--yes", "--json").stdout)
    assert decision["decided_by"].startswith(getpass.getuser())
    assert call_tool(server, "refund_order", order_id="CMD-1", amount=5) == {"result": "refunded"}
    assert run_in_app("approvals", "approve", approval_id, "--yes").returncode == 1
    assert "used" in run_in_app("approvals", "list", "--all", "--state", str(tmp_path / "custom.db")).stdout


def test_show_escapes_arguments_and_deny_sends_its_note(server, run_in_app):
    reason = "\x1b[2J\u200b\n" + " " * 200 + "amount: 1"
    approval_id = request_approval(server, reason=reason)
    text = run_in_app("approvals", "show", approval_id).stdout
    assert r'reason: "\u001b[2J\u200b\n' in text
    assert [line.strip() for line in text.splitlines() if line.strip().startswith("amount")] == ["amount: 5"]
    assert run_in_app("approvals", "deny", approval_id, "--note", "Not today.").returncode == 0
    assert (
        "Not today."
        in call_tool(server, "refund_order", order_id="CMD-1", amount=5, reason=reason)["message"]
    )


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no pseudo-terminals")
def test_approve_shows_the_arguments_and_prompts(server, run_in_app, tmp_path):
    approval_id = request_approval(server)
    for user_input, state in [(b"\n", "pending"), (b"y\n", "approved")]:
        master_fd, terminal_fd = os.openpty()
        os.write(master_fd, user_input)
        command = build_python_command(
            "-m", "toolcrib", "approvals", "approve", approval_id, "--app", tmp_path
        )
        subprocess.run(command, stdin=terminal_fd, stderr=terminal_fd, timeout=60)
        output = b""
        while b"[y/N]" not in output:
            output += os.read(master_fd, 4096)
        os.close(master_fd)
        os.close(terminal_fd)
        assert b'order_id: "CMD-1"' in output
        assert json.loads(run_in_app("approvals", "show", approval_id, "--json").stdout)["state"] == state


@pytest.mark.parametrize(("outcome_flag", "execution_count"), [("--happened", 1), ("--did-not-happen", 2)])
def test_settling_decides_whether_a_write_may_run_again(
    server, run_in_app, tmp_path, outcome_flag, execution_count
):
    attempt_id = call_tool(server, "restart_job", job_id="nightly")["details"]["attempt_id"]
    assert 'job_id: "nightly"' in run_in_app("outcomes", "list").stdout
    assert run_in_app("outcomes", "settle", attempt_id).returncode == 2
    assert run_in_app("outcomes", "settle", attempt_id, outcome_flag).returncode == 0
    assert run_in_app("outcomes", "settle", attempt_id, outcome_flag).returncode == 1
    expected_outcome = outcome_flag.removeprefix("--").replace("-", " ")
    assert (
        f"{attempt_id}  restart_job  {expected_outcome}, said "
        in run_in_app("outcomes", "list", "--settled").stdout
    )
    call_tool(server, "restart_job", job_id="nightly")
    assert len(read_executions(tmp_path)) == execution_count


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("approvals", "required: {list,show,approve,deny}"),
        ("approvals show", "required: ID"),
        ("approvals list 1", "unrecognized arguments: 1"),
        ("approvals deny 1 --all", "unrecognized arguments: --all"),
        ("outcomes settle 1 --happened --did-not-happen", "not allowed with"),
        ("outcomes allow-repeat 1 --happened", "unrecognized arguments: --happened"),
    ],
)
def test_a_subcommand_accepts_only_its_own_arguments(command_line, expected_error):
    process = run_cli(*command_line.split())
    assert process.returncode == 2
    assert expected_error in process.stderr


@pytest.mark.parametrize("command", ["approvals", "outcomes"])
def test_missing_state_is_reported_and_not_created(run_in_app, tmp_path, command):
    process = run_in_app(command, "list")
    assert process.returncode == 1
    assert "There is no state" in process.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_local_call_waits_for_a_pending_write(tmp_path):
    process = run_cli("call", "slow_write", "--app", write_app(tmp_path, APP))
    assert json.loads(process.stdout)["error"] == "OUTCOME_UNKNOWN"
    assert "still running" in process.stderr
    assert read_executions(tmp_path) == ["slow"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send SIGTERM")
def test_a_stopping_server_waits_for_a_pending_write(server, run_in_app, tmp_path):
    assert call_tool(server, "slow_write")["error"] == "OUTCOME_UNKNOWN"
    server.stop()
    assert read_executions(tmp_path) == ["slow"]
    assert json.loads(run_in_app("outcomes", "list", "--json").stdout) == []


@pytest.mark.parametrize("app", [APP, "import azure.functions as f\napp = f.FunctionApp()"])
def test_an_invalid_setting_prints_one_line(tmp_path, app):
    process = run_cli("serve", write_app(tmp_path, app), "--port", 0, env={"TOOLCRIB_AUTH": "oauth"})
    assert process.stderr == "toolcrib: TOOLCRIB_AUTH is 'oauth'. Set it to key or entra.\n"


def test_the_commands_work_on_azure_tables(run_in_app, tmp_path):
    with run_azurite() as connection:
        settings = {"TOOLCRIB_STATE": "azure", "AzureWebJobsStorage": connection}
        (tmp_path / "local.settings.json").write_text(json.dumps({"Values": settings}))
        with serve(write_app(tmp_path, APP)) as server:
            assert run_in_app("approvals", "approve", request_approval(server), "--yes").returncode == 0
            assert call_tool(server, "refund_order", order_id="CMD-1", amount=5) == {"result": "refunded"}


def test_an_administrator_allows_one_repeat(server, run_in_app, tmp_path):
    def refund_with_approval():
        assert run_in_app("approvals", "approve", request_approval(server), "--yes").returncode == 0
        return call_tool(server, "refund_order", order_id="CMD-1", amount=5)

    refund_with_approval()
    repeat_id = call_tool(server, "refund_order", order_id="CMD-1", amount=5)["details"]["repeat_id"]
    process = run_in_app("outcomes", "allow-repeat", repeat_id)
    assert process.returncode == 0
    assert "refund_order may run once more" in process.stdout
    assert refund_with_approval() == {"result": "refunded"}
    assert run_in_app("outcomes", "allow-repeat", repeat_id).returncode == 1
    assert read_executions(tmp_path) == ["CMD-1", "CMD-1"]
