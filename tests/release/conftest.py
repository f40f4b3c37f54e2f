import pytest

from tests.release.environment import ReleaseEnvironment, build_tool, serve_tools
from tests.support.foundry import TOKEN, serve_foundry


@pytest.fixture
def release(tmp_path, capsys, monkeypatch):
    """A `ReleaseEnvironment` with valid evidence for version 2."""
    monkeypatch.setenv("FOUNDRY_TOKEN", TOKEN)
    tools = [build_tool("status"), build_tool("refund", "write")]
    with (
        serve_tools(*tools) as old_server,
        serve_tools(*tools, build_tool("cancel", "write")) as new_server,
        serve_foundry() as foundry,
    ):
        environment = ReleaseEnvironment(tmp_path, capsys, foundry, old_server, new_server)
        environment.write_evidence()
        yield environment
