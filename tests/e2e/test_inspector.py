"""MCP Inspector's command line, and so the official TypeScript client, against the shipped app."""

import json
import os
import subprocess
import tempfile

from tests.support.node import build_node_command


def run_inspector(app, method, *arguments):
    command = build_node_command(
        "@modelcontextprotocol/inspector/clients/launcher/build/index.js",
        *["--cli", app.url, "--transport", "http", "--method", method, *arguments],
        *[part for name, value in app.headers.items() for part in ["--header", f"{name}: {value}"]],
    )
    # Inspector keeps a catalog of servers in the home directory.
    with tempfile.TemporaryDirectory() as home:
        environment = {**os.environ, "HOME": home, "USERPROFILE": home}
        process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", timeout=60)
    assert process.stdout, process.stderr
    return json.loads(process.stdout)


def get_order_status(app, order_id):
    return run_inspector(
        app, "tools/call", "--tool-name", "get_order_status", "--tool-arg", f"order_id={order_id}"
    )


def test_lists_tools(anonymous_app):
    names = {tool["name"] for tool in run_inspector(anonymous_app, "tools/list")["tools"]}

    assert {"get_order_status", "search_orders"} <= names


def test_gets_the_status_of_an_order(app):
    assert get_order_status(app, "CMD-123456")["structuredContent"]["status"] == "shipped"


def test_accepts_a_structured_error(anonymous_app):
    result = get_order_status(anonymous_app, "CMD-000000")

    assert result["isError"]
    assert json.loads(result["content"][0]["text"])["error"] == "NOT_FOUND"


def test_reads_a_resource(anonymous_app):
    [order] = run_inspector(anonymous_app, "resources/read", "--uri", "orders://CMD-123456")["contents"]

    assert json.loads(order["text"])["status"] == "shipped"


def test_gets_a_prompt(anonymous_app):
    arguments = ["--prompt-name", "order_support", "--prompt-args", "order_id=CMD-123456"]
    messages = run_inspector(anonymous_app, "prompts/get", *arguments)["messages"]

    assert any("CMD-123456" in message["content"]["text"] for message in messages)
