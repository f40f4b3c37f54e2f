import json

import pytest

from tests.support import run_cli
from tests.support.server import serve

pytestmark = pytest.mark.slow

APP = """
import azure.functions as func
from toolcrib import Suite, register

suite, app = Suite("s"), func.FunctionApp()

def get(order_id: str, password: str = "") -> str:
    return order_id

for number in range(COUNT):
    suite.tool(effect="read", name=f"get_{number}", description="Return one order. " * 10)(get)
register(app, suite, search=True)
"""


def test_an_app_and_its_url_have_the_same_contract(tmp_path):
    (tmp_path / "function_app.py").write_text(APP.replace("COUNT", "300"))
    assert "Froze 303 tools" in run_cli("freeze", cwd=tmp_path).stdout
    with serve(tmp_path) as server:
        checked = run_cli("freeze", server.url, "--check", cwd=tmp_path)
    assert "is up to date" in checked.stdout, checked.stderr


def test_diff_and_disable_include_hidden_tools(tmp_path):
    (tmp_path / "function_app.py").write_text(APP.replace("COUNT", "3"))
    assert run_cli("freeze", cwd=tmp_path).returncode == 0
    (tmp_path / "function_app.py").write_text(APP.replace("COUNT", "2"))
    assert "get_2" in run_cli("diff", "schemas/contract.json", ".", cwd=tmp_path).stdout

    assert run_cli("disable", "get_1", cwd=tmp_path).returncode == 0
    result = json.loads(run_cli("call", "tool_search", "query=order", cwd=tmp_path).stdout)
    assert [tool["name"] for tool in result["tools"]] == ["get_0"]


def test_an_app_behind_entra_freezes_without_a_token(tmp_path, monkeypatch):
    (tmp_path / "function_app.py").write_text(APP.replace("COUNT", "1"))
    for name, value in {"AUTH": "entra", "TENANT_ID": "t", "AUDIENCE": "a", "ALLOWED_CLIENTS": "c"}.items():
        monkeypatch.setenv(f"TOOLCRIB_{name}", value)
    assert "Froze 4 tools" in run_cli("freeze", cwd=tmp_path).stdout
    assert "UNAUTHENTICATED" in run_cli("call", "call_tool", "name=get_0", cwd=tmp_path).stdout
