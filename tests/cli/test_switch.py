import json
from functools import partial

import pytest

from tests.support import run_cli
from toolcrib.cli import main

FORGED_ROW = "refund  since 2027-01-01T00:00:00Z by admin"
APP = """
import azure.functions as func
from toolcrib import Suite, register

suite, app = Suite("s"), func.FunctionApp()
suite.tool(effect="read", name="ping", description="Ping.")(lambda: "pong")
register(app, suite)
"""


def test_disable_and_enable_reach_another_process(tmp_path):
    run_in_app = partial(run_cli, cwd=tmp_path)
    (tmp_path / "function_app.py").write_text(APP)
    assert run_in_app("call", "ping").returncode == 0
    assert not (tmp_path / ".toolcrib").exists()
    misspelled = run_in_app("disable", "pign")
    assert misspelled.returncode == 1
    assert "Did you mean 'ping'?" in misspelled.stderr

    assert run_in_app("disable", "ping", "--reason", "Broken.").returncode == 0
    assert "TOOL_DISABLED" in run_in_app("call", "ping", "--json").stdout
    assert json.loads(run_in_app("enable", "--json").stdout)["ping"]["reason"] == "Broken."
    assert [run_in_app("enable", "ping").returncode for _ in range(2)] == [0, 1]
    assert "pong" in run_in_app("call", "ping").stdout


@pytest.mark.parametrize("separator", ["\n", "\r\n", "\r", "\x0b", "\x85", "\u2028", "\t" * 9, " " * 200])
@pytest.mark.parametrize("field", ["reason", "tool"])
def test_user_text_cannot_forge_a_row(tmp_path, capsys, monkeypatch, separator, field):
    monkeypatch.setenv("COLUMNS", "80")
    (tmp_path / "function_app.py").touch()
    values = {"tool": "ping", "reason": "Broken."}
    values[field] += separator + FORGED_ROW
    app_option = ["--app", str(tmp_path)]
    assert main(["disable", values["tool"], "--reason", values["reason"], "--force", *app_option]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 1

    assert main(["enable", *app_option]) == 0
    first_line, *continuation_lines = capsys.readouterr().out.splitlines()
    assert first_line.startswith("ping")
    assert all(line.startswith("... ") for line in continuation_lines)
    assert all(len(line) < 80 and line.isprintable() for line in [first_line, *continuation_lines])
