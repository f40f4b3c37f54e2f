"""`ToolboxClient`, against the fake Foundry."""

import asyncio

import pytest

from tests.support.foundry import TOKEN, build_mcp_tool, build_responder, serve_foundry
from toolcrib.release.plan import Toolbox
from toolcrib.release.toolbox import FoundryError, open_toolbox

SERVER_URL = "http://127.0.0.1:1/mcp"


@pytest.fixture
def foundry(monkeypatch):
    monkeypatch.setenv("FOUNDRY_TOKEN", TOKEN)
    with serve_foundry() as foundry:
        foundry.add_connection("app", SERVER_URL + "?code=first")
        foundry.add_version(
            "shop", build_mcp_tool("app", SERVER_URL, project_connection_id="/projects/shop/connections/app")
        )
        foundry.toolbox = Toolbox(
            project_endpoint=foundry.endpoint,
            name="shop",
            server_label="app",
            credential={"env": "FOUNDRY_TOKEN"},
            version="1",
            expected_default="1",
        )
        yield foundry


def call_client(foundry, operation):
    async def run_operation():
        async with open_toolbox(foundry.toolbox) as client:
            return await operation(client)

    return asyncio.run(run_operation())


def compute_digest(foundry, version):
    return call_client(foundry, lambda client: client.compute_version_digest(version))


@pytest.mark.parametrize(
    "change",
    [
        lambda foundry, version: foundry.add_connection("app", SERVER_URL + "/other"),
        lambda foundry, version: foundry.add_connection("app", SERVER_URL + "?slot=2"),
        lambda foundry, version: foundry.add_connection("app", SERVER_URL, "OAuth2"),
        lambda foundry, version: version["tools"][0].update(require_approval="always"),
        lambda foundry, version: version.update(policies={"rai_config": {"rai_policy_name": "lax"}}),
        lambda foundry, version: version.update(skills=[{"type": "skill_reference", "name": "refunds"}]),
    ],
)
def test_the_digest_covers_tools_policies_skills_and_connections(foundry, change):
    original_digest = compute_digest(foundry, "1")
    change(foundry, foundry.get_versions("shop")["1"])
    assert compute_digest(foundry, "1") != original_digest


def test_the_digest_excludes_secrets(foundry):
    tool = foundry.get_versions("shop")["1"]["tools"][0]
    tool.update(authorization="first", headers={"x-functions-key": "first"})
    original_digest = compute_digest(foundry, "1")
    tool.update(authorization="second", headers={"x-functions-key": "second"})
    foundry.add_connection("app", SERVER_URL + "?code=second")
    assert compute_digest(foundry, "1") == original_digest
    assert not foundry.list_writes()  # A connection's credentials are fetched with a POST.


def test_versions_are_read_across_pages(foundry):
    for _ in range(4):
        foundry.add_version("shop")
    definitions = call_client(foundry, lambda client: client.list_versions())
    assert [definition["version"] for definition in definitions] == list("54321")


def test_a_read_is_retried_and_a_write_is_not(foundry):
    for route in ("GET /toolboxes/shop", "PATCH /toolboxes/shop", "POST /toolboxes/shop/versions"):
        foundry.intercept_route(route, build_responder(status=500))
    assert call_client(foundry, lambda client: client.get_default_version()) == "1"
    for write in (
        lambda client: client.set_default_version("1"),
        lambda client: client.create_version({"tools": []}),
    ):
        with pytest.raises(FoundryError, match="HTTP 500") as raised:
            call_client(foundry, write)
        assert not raised.value.is_rejection
    assert len(foundry.list_writes()) == 2


def test_redirects_are_not_followed(foundry):
    foundry.intercept_route(
        "GET /toolboxes/shop", build_responder(status=307, headers={"Location": foundry.url + "/redirected"})
    )
    with pytest.raises(FoundryError, match="HTTP 307"):
        call_client(foundry, lambda client: client.get_default_version())
    assert len(foundry.requests) == 1


def test_failures_report_their_cause(foundry, monkeypatch):
    with pytest.raises(FoundryError, match="version 9 of shop: HTTP 404"):
        compute_digest(foundry, "9")
    monkeypatch.setenv("FOUNDRY_TOKEN", "wrong")
    with pytest.raises(FoundryError, match="Foundry User"):
        compute_digest(foundry, "1")
