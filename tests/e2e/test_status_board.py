"""The MCP App, in a sandboxed frame whose parent acts as the client and relays to the served app."""

import json
from urllib.request import Request, urlopen

import pytest
from playwright.sync_api import expect

from tests.support import ROOT
from tests.support.browser import launch_chromium

# The CSP that MCP Apps applies to a page that declares no domains.
CONTENT_SECURITY_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
CLIENT_SCRIPT = """({html, host}) => {
    const frame = Object.assign(document.createElement("iframe"), {sandbox: "allow-scripts", srcdoc: html});
    frame.style = "width: 420px; height: 20px; border: 0";
    window.received = [];
    window.send = (message) => frame.contentWindow.postMessage({jsonrpc: "2.0", ...message}, "*");
    addEventListener("message", ({data}) => {
        received.push(data);
        if (data.method === "ui/initialize") send({id: data.id, result: host});
        if (data.method === "ui/notifications/size-changed") frame.style.height = `${data.params.height}px`;
    });
    document.body.append(frame);
}"""


def send_request(app, method, **params):
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}).encode()
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    with urlopen(Request(app.url, body, headers | app.headers), timeout=30) as response:
        return json.loads(response.read().decode().partition("data:")[2])["result"]


def get_service_status(app, service):
    return send_request(app, "tools/call", name="get_service_status", arguments={"service": service})


class StatusBoard:
    def __init__(self, page, html, theme="light", capabilities=None):
        self.page = page
        self.frame = page.frame_locator("iframe")
        host = {
            "protocolVersion": "2026-01-26",
            "hostInfo": {"name": "test", "version": "1"},
            "hostCapabilities": {"serverTools": {}} if capabilities is None else capabilities,
            "hostContext": {"theme": theme},
        }
        page.set_content(
            f'<meta http-equiv="Content-Security-Policy" content="{CONTENT_SECURITY_POLICY}"><body></body>'
        )
        page.evaluate(CLIENT_SCRIPT, {"html": html, "host": host})
        self.wait_for_message(method="ui/notifications/initialized")

    def send_message(self, **message):
        self.page.evaluate("message => send(message)", message)

    def send_notification(self, name, params):
        self.send_message(method=f"ui/notifications/{name}", params=params)

    def wait_for_message(self, **fields):
        """Wait for a message from the page that has these fields."""
        script = (
            "fields => received.find(sent => Object.keys(fields).every(key => sent[key] === fields[key]))"
        )
        return self.page.wait_for_function(script, arg=fields).json_value()

    def expect_text(self, **texts):
        for name, text in texts.items():
            expect(self.frame.locator(f"#{name}")).to_contain_text(text)


@pytest.fixture(scope="module")
def html(anonymous_app):
    tools = {tool["name"]: tool for tool in send_request(anonymous_app, "tools/list")["tools"]}
    uri = tools["get_service_status"]["_meta"]["ui"]["resourceUri"]
    [content] = send_request(anonymous_app, "resources/read", uri=uri)["contents"]
    assert uri.startswith("ui://")
    assert content["mimeType"] == "text/html;profile=mcp-app"
    return content["text"]


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """Fails the test on a script error, or on anything that the policy blocked."""
    errors = []
    with browser.new_context() as context:
        page = context.new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: errors.append(message.text))
        yield page
    assert errors == []


def test_the_page_is_served_as_written(html):
    assert html == (ROOT / "tools/operations/status_board.html").read_text(encoding="utf-8")


def test_the_shipped_app_reports_itself_available_with_or_without_a_key(app):
    assert get_service_status(app, "this-app")["structuredContent"]["status"] == "available"


def test_the_board_initializes_shows_the_result_and_tears_down(page, html, anonymous_app):
    board = StatusBoard(page, html)
    initialize_params = board.wait_for_message(method="ui/initialize")["params"]
    assert initialize_params.keys() == {"protocolVersion", "appInfo", "appCapabilities"}

    board.send_notification("tool-input", {"arguments": {"service": "this-app"}})
    board.expect_text(service="this-app", status="checking")
    board.send_notification("tool-result", get_service_status(anonymous_app, "this-app"))
    board.expect_text(status="available", detail="HTTP 200", time="Checked")

    board.send_message(id="teardown", method="ui/resource-teardown", params={})
    assert board.wait_for_message(id="teardown")["result"] == {}
    board.send_message(id="unsupported", method="tools/list")
    assert board.wait_for_message(id="unsupported")["error"]["code"] == -32601


def test_the_board_shows_errors_and_cancellations(page, html, anonymous_app):
    board = StatusBoard(page, html)
    board.send_notification("tool-result", get_service_status(anonymous_app, "shop"))
    board.expect_text(status="not checked", detail="no service named shop", hint="Choose from: this-app")
    board.send_notification(
        "tool-result", {"isError": True, "content": [{"type": "text", "text": "Bad gateway"}]}
    )
    board.expect_text(status="not checked", detail="Bad gateway")
    board.send_notification("tool-cancelled", {"reason": "user action"})
    board.expect_text(status="cancelled", detail="user action")


def test_checking_again_calls_the_tool_and_a_failure_replaces_the_previous_result(page, html, anonymous_app):
    board = StatusBoard(page, html)
    board.send_notification("tool-result", get_service_status(anonymous_app, "this-app"))
    board.frame.get_by_role("button").click()
    call = board.wait_for_message(method="tools/call")
    board.send_message(id=call["id"], error={"code": -32000, "message": "The user declined."})
    board.expect_text(status="not checked", detail="The user declined.")

    board.frame.get_by_role("button").click()
    call = board.wait_for_message(method="tools/call", id=call["id"] + 1)
    board.send_message(id=call["id"], result=send_request(anonymous_app, "tools/call", **call["params"]))
    board.expect_text(status="available")


def test_there_is_no_button_where_a_page_may_not_call_tools(page, html, anonymous_app):
    board = StatusBoard(page, html, capabilities={})
    board.send_notification("tool-result", get_service_status(anonymous_app, "this-app"))
    board.expect_text(status="available")
    expect(board.frame.locator("button")).to_be_hidden()


def test_markup_is_escaped_and_the_frame_is_resized(page, html):
    markup = "<b>bold</b> <img alt=picture> " * 20
    board = StatusBoard(page, html)
    status = {"service": markup, "status": "degraded", "detail": markup, "checked_at": "2026-01-01T00:00:00Z"}
    board.send_notification("tool-result", {"content": [], "structuredContent": status})
    board.expect_text(service=markup, detail=markup)
    expect(board.frame.locator("b, img")).to_have_count(0)

    height = board.frame.locator("html").evaluate("page => Math.ceil(page.getBoundingClientRect().height)")
    assert height > 300
    expect(page.locator("iframe")).to_have_css("height", f"{height}px")


def test_the_board_follows_the_clients_theme(page, html):
    board = StatusBoard(page, html, theme="dark")
    expect(board.frame.locator("body")).to_have_css("background-color", "rgb(27, 30, 35)")
    board.send_notification("host-context-changed", {"theme": "light"})
    expect(board.frame.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
