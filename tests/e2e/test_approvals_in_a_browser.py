"""An agent requests approval, a person decides in Chromium, and the write runs once."""

import re
from pathlib import Path

import pytest

from tests.cli.sample import write_app
from tests.cli.write_tools_app import APP, call_tool, read_executions
from tests.support.browser import launch_chromium
from tests.support.issuer import Issuer
from tests.support.server import serve

REFUND = {"order_id": "CMD-1", "amount": 20}


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with browser.new_context(viewport={"width": 360, "height": 740}) as context:
        context.set_default_timeout(20_000)
        yield context.new_page()


def click_button(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()
    return page.inner_text("main")


def test_a_person_signs_in_and_approves_and_the_write_runs_once(page, tmp_path):
    with Issuer() as issuer, serve(write_app(tmp_path, APP), env=issuer.get_environment()) as server:
        token = issuer.issue_access_token(oid="ann", name="Ann", roles=["orders.approve"])
        approval_url = call_tool(server, "refund_order", token, **REFUND)["details"]["approval_url"]

        issuer.sign_in_as(oid="ann", name="Ann", roles=["orders.approve"])
        page.goto(approval_url, wait_until="commit")
        page.get_by_text("somebody else must decide").wait_for()
        assert page.get_by_role("button").count() == 0
        assert page.request.get(page.url, headers={"Authorization": f"Bearer {token}"}).status == 403

        page.context.clear_cookies()
        issuer.sign_in_as(oid="bob", name="Bob", roles=["orders.approve"])
        page.goto(approval_url, wait_until="commit")
        page.get_by_role("button", name="Approve").wait_for()
        with page.expect_request(lambda request: request.method == "POST") as request_info:
            assert "Bob (bob)" in click_button(page, "Approve")
        assert approval_url.startswith(request_info.value.header_value("origin"))
        assert request_info.value.header_value("referer").endswith(approval_url.partition("=")[2])

        assert read_executions(tmp_path) == []
        assert call_tool(server, "refund_order", token, **REFUND) == {"result": "refunded"}
        assert call_tool(server, "refund_order", token, **REFUND)["error"] == "DUPLICATE_CALL"
        assert read_executions(tmp_path) == ["CMD-1"]
        page.reload()
        assert page.inner_text(".state") == "used"


def test_the_dev_link_authenticates_one_browser_and_never_reaches_the_agent(page, tmp_path):
    configured_state = tmp_path / "configured.db"
    with serve(write_app(tmp_path, APP), "--dev", env={"TOOLCRIB_STATE": str(configured_state)}) as server:
        sign_in_url, secret = server.wait_for(r"http\S+\?dev=(\S+)").group(0, 1)
        temporary_state = Path(server.wait_for(r"State, for this run only: (.+)")[1])
        error = call_tool(server, "refund_order", **REFUND)
        approval_url = error["details"]["approval_url"]
        assert secret not in str(error)

        for url in (approval_url, f"{approval_url}?dev=wrong"):
            assert page.goto(url).status == 403
            assert "CMD-1" not in page.content()
        page.goto(sign_in_url)
        assert secret not in page.url + page.content()
        [cookie] = page.context.cookies()
        assert cookie["httpOnly"]

        page.goto(approval_url)
        page.get_by_label("Note").fill("Too much.\nAsk for less.")
        assert "denied" in click_button(page, "Deny")
        assert "Too much.\nAsk for less." in call_tool(server, "refund_order", **REFUND)["message"]

        assert call_tool(server, "restart_job", job_id="nightly")["error"] == "OUTCOME_UNKNOWN"
        page.get_by_role("link", name="All requests").click()
        assert "is settled" in click_button(page, "It happened")
        assert call_tool(server, "restart_job", job_id="nightly")["error"] == "DUPLICATE_CALL"
        assert temporary_state.exists()
    assert read_executions(tmp_path) == ["nightly"]
    assert not configured_state.exists()
    assert not (tmp_path / ".toolcrib").exists()


def test_markup_is_escaped_and_long_text_fits_a_phone_viewport(page, tmp_path):
    console_messages = []
    page.on("console", lambda message: console_messages.append(message.text))
    with serve(write_app(tmp_path, APP), "--dev") as server:
        call_tool(
            server, "refund_order", order_id="<img src=x>\u202e1", amount=5, reason="x" * 600 + " " * 300
        )
        page.goto(server.wait_for(r"http\S+\?dev=\S+")[0])
        assert page.locator("img").count() == 0
        assert r'"<img src=x>\u202e1"' in page.locator(".text").all_inner_texts()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        light_background = page.evaluate("getComputedStyle(document.body).backgroundColor")
        page.emulate_media(color_scheme="dark")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") != light_background
    assert not [text for text in console_messages if re.search("Content.Security.Policy", text)]
