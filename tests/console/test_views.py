import html
import json
import re
import time
from dataclasses import replace
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.issuer import TENANT, Issuer
from toolcrib import Approval, Caller, Server, Suite
from toolcrib.approvals.requests import build_request_rows
from toolcrib.console.messages import Request
from toolcrib.console.views import handle_request
from toolcrib.display import escape_invisible, format_literal
from toolcrib.storage.keys import PARTITION, generate_id
from toolcrib.testing import Client

suite = Suite("orders")


@suite.tool(effect="write", same_action=["order", "extra"], approval=Approval(role="approve"))
async def pay(order: str, extra: dict[str, Any] | None = None) -> str:
    """Pay an order."""
    return "paid"


@suite.tool(effect="write")
async def restart(job: str) -> str:
    """Restart a job."""
    raise ConnectionError


@pytest.fixture(scope="module")
def issuer():
    with Issuer() as issuer:
        yield issuer


class ConsoleClient:
    """An agent acting as Ann, and the console. Each request gets a new `Server`, as on another instance."""

    def __init__(self, issuer):
        self.issuer = issuer
        self.agent = Client(suite).acting_as(Caller(tenant_id=TENANT, object_id="ann", name="Ann"))
        self.settings = replace(self.agent.server.settings, entra=issuer.entra)
        self.store = self.agent.server.store
        self.approver = self.sign_in("bob", "approve")

    def sign_in(self, name, *roles):
        return {"X-MS-TOKEN-AAD-ID-TOKEN": self.issuer.issue_id_token(oid=name, name=name, roles=list(roles))}

    def request_approval(self, order="CMD-1", **arguments):
        return self.agent.call("pay", order=order, **arguments).error["details"]["approval_id"]

    def send(self, headers, path="", **form):
        url = urlsplit(path)
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        request = Request("POST" if form else "GET", url.path, query, headers, urlencode(form).encode())
        server = Server(settings=self.settings, store=self.store)
        server.clock = self.agent.server.clock
        return self.agent.run(handle_request(request, server))

    def get_csrf_token(self, headers, path):
        return re.search(r'name="csrf" value="(\w+)"', self.send(headers, path).text)[1]

    def get_state(self, approval_id):
        return self.agent.run(self.agent.server.approvals.get(approval_id)).state


@pytest.fixture
def console(issuer):
    return ConsoleClient(issuer)


def test_an_approval_allows_one_call_and_its_form_cannot_be_replayed(console):
    approval_id = console.request_approval()
    form = {"csrf": console.get_csrf_token(console.approver, ""), "answer": "approve"}
    assert console.send(console.approver, approval_id, **form).status_code == 303
    assert console.agent.call("pay", order="CMD-1").data == {"result": "paid"}
    assert console.send(console.approver, approval_id, **form).status_code == 409
    console.agent.advance(24 * 3600 + 1)
    second_id = console.request_approval()
    assert console.send(console.approver, second_id, **form).status_code == 403
    assert console.get_state(second_id) == "pending"


def test_a_denial_reaches_the_agent_with_its_note(console):
    approval_id = console.request_approval()
    console.send(
        console.approver,
        approval_id,
        csrf=console.get_csrf_token(console.approver, approval_id),
        answer="deny",
        note="<b>No\u200b",
    )
    assert console.agent.call("pay", order="CMD-1").error["error"] == "APPROVAL_DENIED"
    assert r"&lt;b&gt;No<mark>\u200b</mark>" in console.send(console.approver, approval_id).text


def test_an_expired_request_cannot_be_approved(console):
    approval_id = console.request_approval()
    csrf = console.get_csrf_token(console.approver, approval_id)
    console.agent.advance(3601)
    response = console.send(console.approver, approval_id, csrf=csrf, answer="approve")
    assert response.status_code == 409
    assert "expired" in response.text
    assert "<form" not in console.send(console.approver).text


def test_a_requester_sees_the_state_and_cannot_approve(console):
    approval_id = console.request_approval()
    response = console.send(console.sign_in("ann", "approve"), approval_id, csrf="any", answer="approve")
    assert response.status_code == 403
    assert "somebody else" in response.text
    text = console.send(console.sign_in("ann"), approval_id).text
    assert ">pending<" in text
    assert "<form" not in text


def test_a_user_without_the_role_sees_and_decides_nothing(console):
    denied = console.agent.call("pay", order="CMD-2")
    console.agent.deny(denied)
    approval_id, outsider = console.request_approval(), console.sign_in("eve", "other")
    attempt_id = console.agent.call("restart", job="nightly").error["details"]["attempt_id"]
    assert not re.search(">pay<|>restart<|Ann", console.send(outsider).text)
    for path in (approval_id, f"outcomes/{attempt_id}"):
        assert console.send(outsider, path).status_code == 404
        assert console.send(outsider, path, csrf="any", answer="approve").status_code == 404


def test_a_csrf_token_is_bound_to_one_user_and_one_request(console):
    approval_id, other_id = console.request_approval(), console.request_approval("CMD-2")
    for csrf in (
        "",
        "é",
        console.get_csrf_token(console.approver, other_id),
        console.get_csrf_token(console.sign_in("cat", "approve"), approval_id),
    ):
        assert console.send(console.approver, approval_id, csrf=csrf, answer="approve").status_code == 403
    assert console.get_state(approval_id) == "pending"


@pytest.mark.parametrize(
    ("form", "expected_status"),
    [({"answer": "maybe"}, 400), ({"note": "x" * 1001}, 409), ({"note": "x" * 40_000}, 413)],
)
def test_an_invalid_form_changes_nothing(console, form, expected_status):
    approval_id = console.request_approval()
    form = {"csrf": console.get_csrf_token(console.approver, approval_id), "answer": "approve", **form}
    assert console.send(console.approver, approval_id, **form).status_code == expected_status
    assert console.get_state(approval_id) == "pending"


@pytest.mark.parametrize(
    "credential_name", ["Authorization", "X-ZUMO-AUTH", "x-functions-key", "?code=k", "?Code="]
)
def test_a_key_or_token_is_rejected_even_with_a_valid_id_token(console, credential_name):
    approval_id = console.request_approval()
    headers, query = {**console.approver, credential_name: "k"}, ""
    if credential_name.startswith("?"):
        headers, query = console.approver, credential_name
    assert console.send(headers, approval_id + query).status_code == 403
    csrf = console.get_csrf_token(console.approver, approval_id)
    assert console.send(headers, approval_id + query, csrf=csrf, answer="approve").status_code == 403
    assert console.get_state(approval_id) == "pending"


def test_a_missing_or_invalid_id_token_redirects_to_sign_in_once(console, issuer):
    approval_id = console.request_approval()
    tokens = [
        issuer.issue_access_token(roles=["approve"]),
        issuer.issue_id_token(roles=["approve"], exp=1),
        "malformed",
    ]
    for headers in [
        {"X-MS-CLIENT-PRINCIPAL-ID": "bob"},
        *({"X-MS-TOKEN-AAD-ID-TOKEN": token} for token in tokens),
    ]:
        location = urlsplit(console.send(headers, approval_id).headers["Location"])
        assert location.path == "/.auth/login/aad"
        return_path = dict(parse_qsl(location.query))["post_login_redirect_uri"].removeprefix(
            "/api/approvals/"
        )
        assert console.send(headers, return_path).status_code == 401
        assert console.send(headers, approval_id, answer="approve").status_code == 401
    assert console.send(console.approver, return_path).headers["Location"] == f"/api/approvals/{approval_id}"


def test_with_keys_the_page_names_the_command_and_a_dev_secret_needs_dev_mode(console):
    console.request_approval()
    console.settings = replace(console.settings, entra=None, environment={"TOOLCRIB_DEV_SECRET": "s"})
    response = console.send(console.approver, "?dev=s")
    assert "toolcrib approvals approve" in response.text
    assert "CMD-1" not in response.text
    assert "Set-Cookie" not in response.headers


def test_an_outcome_that_did_not_happen_unblocks_the_action(console):
    attempt_id = console.agent.call("restart", job="nightly").error["details"]["attempt_id"]
    settler, path = console.sign_in("sam", "toolcrib.settle"), f"outcomes/{attempt_id}"
    assert console.send(settler, path, csrf="wrong", answer="did-not-happen").status_code == 403
    assert (
        console.send(
            settler, path, csrf=console.get_csrf_token(settler, ""), answer="did-not-happen"
        ).status_code
        == 303
    )
    assert console.agent.call("restart", job="nightly").error["details"]["attempt_id"] != attempt_id


def test_a_store_failure_is_a_503_page_with_the_security_headers(console, tmp_path):
    ok_response = console.send(console.approver)
    console.settings, console.store = replace(console.settings, state=str(tmp_path)), None
    error_response = console.send(console.approver)
    assert error_response.status_code == 503
    assert str(tmp_path) not in error_response.text
    for response in (ok_response, error_response, console.send({})):
        assert re.match(
            "default-src 'none'.*frame-ancestors 'none'", response.headers["Content-Security-Policy"]
        )
        assert response.headers["Cache-Control"] == "no-store"


def test_a_string_cannot_imitate_a_number_or_a_field(console):
    approval_id = console.request_approval(
        '5"\namount: 1', extra={"n": 5, "s": "5", "a\u3164": [None, {}], "items": 1}
    )
    text = html.unescape(re.sub("<[^>]+>", "", console.send(console.approver, approval_id).text))
    rendered = " ".join(text.split())
    assert r'order "5\"\namount: 1"' in rendered
    assert all(part in rendered for part in ["n 5 ", 's "5"', r'"a\u3164" null {}', "items 1"])


def test_long_arguments_are_decided_only_on_the_detail_page(console):
    approval_id = console.request_approval("x" * 5000)
    assert "<form" not in console.send(console.approver).text
    assert "x" * 5000 in console.send(console.approver, approval_id).text


def test_pagination_lists_each_decision_once_and_skips_other_roles(console):
    template = console.agent.run(console.agent.server.approvals.get(console.request_approval()))
    roles = ["approve"] * 30 + ["other"] * 1140 + ["approve"] * 30
    requests = [
        replace(template, id=generate_id(time.time() - age), role=role, state="used")
        for age, role in enumerate(roles, 9)
    ]
    for start in range(0, len(requests), 100):
        rows = [build_request_rows(request, None)[1] for request in requests[start : start + 100]]
        console.agent.run(console.store.commit(PARTITION, rows))
    listed_ids, query = [], [""]
    while query:
        text = console.send(console.approver, query[0]).text.partition("Past decisions")[2]
        listed_ids += re.findall(r'href="/api/approvals/(\w+)"', text)
        query = re.findall(r"\?before=\w+", text)
    assert listed_ids == [request.id for request in requests if request.role == "approve"]


@given(st.text())
def test_escaped_text_is_printable_and_round_trips(text):
    rendered = escape_invisible(format_literal(text))
    assert rendered.isprintable()
    assert json.loads(rendered) == text


def test_deeply_nested_arguments_do_not_break_the_overview(console):
    console.request_approval(extra='{"a":' + "[" * 60 + '"<core>"' + "]" * 60 + "}")
    assert "&lt;core&gt;" in console.send(console.approver).text


@pytest.mark.parametrize(
    "extra", [{"CONNECTION_STRING": "Server=prod-db;Database=orders"}, {"command": "PASSWORD=x|./wipe.sh"}]
)
def test_an_approver_sees_values_that_look_like_credentials_and_the_store_does_not(console, extra):
    [value] = extra.values()
    approval_id = console.request_approval(extra=extra)

    assert value in console.send(console.approver).text
    assert value in console.send(console.approver, approval_id).text
    assert value not in str(console.agent.run(console.store.scan("writes", "")))


def test_without_the_encryption_key_a_request_can_be_denied_but_not_approved(console):
    approval_id = console.request_approval(extra={"command": "PASSWORD=x|./wipe.sh"})
    console.settings = replace(console.settings, environment={"TOOLCRIB_ENCRYPTION_KEY": "another key " * 3})
    csrf = console.get_csrf_token(console.approver, approval_id)

    assert (
        "TOOLCRIB_ENCRYPTION_KEY"
        in console.send(console.approver, approval_id, csrf=csrf, answer="approve").text
    )
    assert console.get_state(approval_id) == "pending"
    assert console.send(console.approver, approval_id, csrf=csrf, answer="deny").status_code == 303


@pytest.mark.parametrize(
    ("text", "is_accepted"),
    [("漢" * 34_000, True), ("😀" * 199_000, True), ("漢" * 200_001, False)],
    ids=["34k", "199k", "over"],
)
def test_the_size_limit_of_a_request_counts_characters(console, text, is_accepted):
    result = console.agent.call("pay", order=text)

    assert result.error["error"] == ("APPROVAL_REQUIRED" if is_accepted else "INVALID_ARGUMENT")
    if is_accepted:
        console.agent.approve(result)
        assert console.agent.call("pay", order=text).text == "paid"


def test_a_user_with_the_role_allows_one_repeat(console):
    def pay_with_approval():
        console.agent.approve(console.agent.call("pay", order="CMD-1"))
        return console.agent.call("pay", order="CMD-1").text

    pay_with_approval()
    details = console.agent.call("pay", order="CMD-1").error["details"]
    path = f"repeats/{details['repeat_id']}"
    assert details["repeat_url"].endswith(path)
    assert console.send(console.sign_in("eve", "other"), path).status_code == 404
    assert "CMD-1" in console.send(console.approver, path).text
    assert console.send(console.approver, path, csrf="wrong", answer="allow").status_code == 403

    form = {"csrf": console.get_csrf_token(console.approver, path), "answer": "allow"}
    assert "One repeat is allowed" in console.send(console.approver, path, **form).text
    assert pay_with_approval() == "paid"
    assert console.send(console.approver, path, **form).status_code == 404
