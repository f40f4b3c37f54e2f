import azure.functions as func
import pytest

from toolcrib import DefinitionError, Suite, register
from toolcrib.testing import Client


@pytest.fixture
def register_tool(monkeypatch):
    def register_tool(function_timeout, app=None, **options):
        monkeypatch.setenv("AzureFunctionsJobHost__functionTimeout", function_timeout)
        suite = Suite("jobs")

        @suite.tool(effect="read", **options)
        async def export() -> str:
            """Export."""
            return "done"

        return register(app or func.FunctionApp(), suite)

    return register_tool


@pytest.mark.parametrize(
    ("function_timeout", "options", "expected"),
    [
        ("00:10:00", {"timeout": 231}, "230 seconds.*background=True"),
        ("00:10:00", {"timeout": 601, "background": True}, '"functionTimeout": "00:11:00"'),
        ("00:01:00", {"timeout": 61}, r"above functionTimeout \(60 seconds\)"),
    ],
)
def test_a_timeout_above_the_host_limit_is_rejected(register_tool, function_timeout, options, expected):
    with pytest.raises(DefinitionError, match=expected):
        register_tool(function_timeout, **options)


@pytest.mark.parametrize(
    ("function_timeout", "options", "expected"),
    [
        ("00:10:00", {"timeout": 230}, 230),
        ("00:10:00", {"timeout": 600, "background": True}, 600),
        ("00:10:00", {"background": True}, 595),
        ("00:00:10", {}, 9),
    ],
)
def test_explicit_and_default_timeouts_are_within_the_host_limit(
    register_tool, function_timeout, options, expected
):
    assert register_tool(function_timeout, **options).tools["export"].timeout == expected


def test_the_test_client_accepts_what_the_apps_function_timeout_allows(register_tool):
    app = func.FunctionApp()
    register_tool("02:00:00", app, timeout=3600, background=True)
    client = Client(app)
    task_id = client.call("export").data["task_id"]
    client.finish()
    assert client.call("get_task", task_id=task_id).data["result"] == {"result": "done"}


def test_a_resource_has_the_foreground_limit():
    suite = Suite("jobs")

    @suite.resource("jobs://log", timeout=231)
    async def read_log() -> str:
        """Read the log."""
        return ""

    with pytest.raises(DefinitionError, match=r"timeout=230 or less\."):
        Client(suite)
