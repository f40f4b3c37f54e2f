import asyncio
import json
import re
import time
from types import SimpleNamespace

import httpx2
import pytest
from azure.ai.projects.models import MCPTool, MCPToolboxTool
from azure.core.credentials import AccessToken
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.cli.sample import write_app
from tests.support import ROOT, run_cli
from tests.support.issuer import APP, CLIENT, Issuer
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.doctor.clients import CONFIGURATORS

URL = "https://shop.example.com/runtime/webhooks/mcp"
KEY = "the-planted-key"
WRITE_TOOLS = ["cancel_order", "refund_order", "restart_job"]
SEARCH_APP = """\
import azure.functions as func
from toolcrib import register
from tools import orders

app = func.FunctionApp()
register(app, orders.suite, search=True)
"""


@pytest.fixture
def run_config(capsys, tmp_path):
    """Run the command on an empty directory and the shipped contract, so that no app is imported."""

    def run(client, *options, url=URL, status=0):
        default_options = ["--url", url, "--app", tmp_path, "--contract", ROOT / "schemas/contract.json"]
        assert main(["config", client, *map(str, [*default_options, *options])]) == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="module", params=["key", "entra"])
def server_info(request, shipped_app, tmp_path_factory):
    state = {"TOOLCRIB_STATE": str(tmp_path_factory.mktemp("state") / "state.db")}
    with Issuer() as issuer:
        options, settings = (["--key", KEY], {}) if request.param == "key" else ([], issuer.get_environment())
        with serve(shipped_app, *options, env=state | settings) as server:
            yield SimpleNamespace(url=server.url, auth=request.param, token=issuer.issue_access_token())


def get_caller_kind(entry, values):
    """Fill in an entry's ${...} as its client would, and return the caller kind that the server reports."""
    headers = {
        name: re.sub(r"\$\{(.+?)\}", lambda match: values[match[1]], value)
        for name, value in entry["headers"].items()
    }

    async def call_whoami():
        http = httpx2.AsyncClient(headers=headers, timeout=20)
        async with http, Client(streamable_http_client(entry["url"], http_client=http)) as client:
            return (await client.call_tool("whoami", {})).structured_content["kind"]

    assert entry["type"] == "http"
    return asyncio.run(call_whoami())


def test_the_vscode_entry_reaches_the_app(run_config, server_info):
    document = json.loads(run_config("vscode", "--auth", server_info.auth, url=server_info.url).out)
    if server_info.auth == "entra":  # The 401 starts the sign-in.
        assert document == {"servers": {"toolcrib": {"type": "http", "url": server_info.url}}}
        return
    [prompt_input] = document["inputs"]
    assert (prompt_input["type"], prompt_input["password"]) == ("promptString", True)
    assert get_caller_kind(document["servers"]["toolcrib"], {f"input:{prompt_input['id']}": KEY}) == "key"


def test_the_claude_entry_reaches_the_app(run_config, server_info):
    entry = json.loads(run_config("claude", "--auth", server_info.auth, url=server_info.url).out)[
        "mcpServers"
    ]["toolcrib"]
    kind = get_caller_kind(entry, {"TOOLCRIB_KEY": KEY, "TOOLCRIB_TOKEN": server_info.token})
    assert kind == {"key": "key", "entra": "user"}[server_info.auth]


def test_the_agent_framework_module_connects_and_requires_approval_except_for_known_reads(
    run_config, server_info, monkeypatch, tmp_path
):
    older_tools = json.loads((ROOT / "schemas/contract.json").read_bytes())["tools"]
    (tmp_path / "older.json").write_text(
        json.dumps([tool for tool in older_tools if tool["name"] != "get_price"])
    )
    options = [
        "--auth",
        server_info.auth,
        "--audience",
        f"api://{APP}",
        "--contract",
        tmp_path / "older.json",
    ]
    module, scopes = {}, []
    exec(run_config("agent-framework", *options, url=server_info.url).out, module)
    monkeypatch.setenv("TOOLCRIB_KEY", KEY)

    def get_token(*requested_scopes, **_):
        scopes.extend(requested_scopes)
        return AccessToken(server_info.token, int(time.time()) + 3600)

    async def use_module():
        credential = [SimpleNamespace(get_token=get_token)] if server_info.auth == "entra" else []
        async with module["connect"](*credential) as server:
            [content] = await server.call_tool("whoami")
            return content.text, [
                tool.name for tool in server.functions if tool.approval_mode != "never_require"
            ]

    text, tools_requiring_approval = asyncio.run(use_module())
    assert json.loads(text)["kind"] == {"key": "key", "entra": "user"}[server_info.auth]
    assert sorted(tools_requiring_approval) == sorted([*WRITE_TOOLS, "get_price"])
    assert scopes == ([f"api://{APP}/.default"] if server_info.auth == "entra" else [])


@pytest.mark.parametrize("auth", ["key", "entra"])
@pytest.mark.parametrize("client", ["foundry", "toolbox"])
def test_every_allowed_foundry_tool_is_in_an_approval_list(run_config, client, auth):
    document = json.loads(run_config(client, "--auth", auth, "--connection", "shop").out)
    model, [fields] = (MCPTool, [document]) if client == "foundry" else (MCPToolboxTool, document["tools"])
    assert fields.pop("type") == "mcp"
    tool = model(**fields)  # As keywords, a field that the SDK does not know is an error.
    approval_lists = model(fields).require_approval

    assert (tool.server_label, tool.server_url, tool.project_connection_id) == ("toolcrib", URL, "shop")
    assert approval_lists.always.tool_names == WRITE_TOOLS
    assert "get_order_status" in approval_lists.never.tool_names
    assert sorted(tool.allowed_tools) == sorted(
        approval_lists.always.tool_names + approval_lists.never.tool_names
    )


def test_with_tool_search_only_call_write_tool_needs_approval(tmp_path):
    output = run_cli("config", "foundry", "--url", URL, "--app", write_app(tmp_path, SEARCH_APP))
    assert json.loads(output.stdout)["require_approval"] == {
        "always": {"tool_names": ["call_write_tool"]},
        "never": {"tool_names": ["call_tool", "get_task", "tool_search"]},
    }


def test_a_tool_of_unknown_effect_needs_approval(tmp_path):
    output = run_cli("config", "foundry", "--url", URL, "--app", write_app(tmp_path))
    assert list(json.loads(output.stdout)["require_approval"]) == ["always"]


def test_server_json_satisfies_the_registry_constraints(run_config, tmp_path):
    mcp_settings = {"serverName": "Shop " * 40, "serverVersion": "2.1.0"}
    (tmp_path / "host.json").write_text(json.dumps({"extensions": {"mcp": mcp_settings}}))
    document = json.loads(run_config("server-json").out)
    [remote] = document["remotes"]
    [header] = remote["headers"]

    assert (document["name"], document["version"]) == ("com.example.shop/toolcrib", "2.1.0")
    assert len(document["title"]) == len(document["description"]) == 100
    assert (remote["type"], remote["url"]) == ("streamable-http", URL)
    assert (header["name"], header["isSecret"], "value" in header) == ("x-functions-key", True, False)


@pytest.mark.parametrize("auth", ["key", "entra"])
@pytest.mark.parametrize("client", CONFIGURATORS)
def test_no_secret_and_no_idempotency_key_is_printed(run_config, monkeypatch, client, auth):
    monkeypatch.setenv("TOOLCRIB_KEY", KEY)
    monkeypatch.setenv("TOOLCRIB_TOKEN", KEY)
    url = f"https://me:{KEY}@shop.example.com/?Code={KEY}==&slot=a%26b&subscription-key={KEY}#{KEY}"
    output = run_config(client, "--auth", auth, "--audience", APP, url=url)

    assert f'"{URL}?slot=a%26b"' in output.out
    assert KEY not in output.out + output.err
    assert "idempotency" not in output.out.lower()


def test_the_mode_and_audience_come_from_the_apps_settings(run_config, tmp_path):
    values = {"TOOLCRIB_AUTH": "Entra", "TOOLCRIB_AUDIENCE": f"{APP}, api://shop"}
    (tmp_path / "local.settings.json").write_text(json.dumps({"Values": values}), "utf-8-sig")
    assert '"api://shop/.default"' in run_config("agent-framework").out
    entry = json.loads(run_config("claude", "--client-id", CLIENT).out)["mcpServers"]["toolcrib"]
    assert entry == {"type": "http", "url": URL, "oauth": {"clientId": CLIENT, "callbackPort": 8765}}


def test_a_local_server_gets_a_key_only_when_it_has_one(run_config):
    assert "headers" not in run_config("vscode", url="http://localhost:7071").out
    assert "headers" in run_config("vscode", url="http://localhost:7071?code=k").out


@pytest.mark.parametrize(
    ("client", "options", "cause"),
    [
        (f"{URL}?code={KEY}", [], "Choose a client"),
        ("vscode", ["--url", f"shop.example.com?code={KEY}"], "must look like"),
        ("vscode", ["--url", f"{URL}&code={KEY}"], "must look like"),
        ("claude", ["--url", URL + "/${HOME}"], "must look like"),
        ("vscode", ["--url", f"http://shop.example.com?code={KEY}"], "Use https"),
        ("vscode", ["--label", "my shop"], "--label"),
        ("vscode", ["--app", "no-such-directory"], "not a directory"),
        ("foundry", ["--contract", "no-such.json"], "no-such.json"),
        ("agent-framework", ["--auth", "entra"], "--audience"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(run_config, client, options, cause):
    output = run_config(client, *options, status=2)
    assert output.out == ""
    assert cause in output.err
    assert KEY not in output.err


def test_the_name_length_limit_includes_the_toolbox_prefix(run_config, tmp_path):
    (tmp_path / "long.json").write_text(json.dumps([{"name": "a" * 54}]))
    assert "over 64" in run_config("toolbox", "--contract", tmp_path / "long.json", status=2).err
    assert "a" * 54 in run_config("toolbox", "--contract", tmp_path / "long.json", "--label", "shop").out
