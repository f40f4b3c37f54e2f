"""How argument and scope values are shown to an approver, on the page and on the command line."""

# ruff: noqa: RUF001

import json
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.console.test_views import (
    console,  # noqa: F401
    issuer,  # noqa: F401
)
from toolcrib import Caller
from toolcrib.cli import main
from toolcrib.cli.output import format_call
from toolcrib.console.messages import render_page
from toolcrib.display import escape_invisible, format_literal

SPOOFED_HOST = "p\u0430ypal.com"


def test_page_and_cli_mark_a_mixed_script_word(console, capsys):  # noqa: F811
    approval_id = console.request_approval(SPOOFED_HOST, extra={SPOOFED_HOST: [SPOOFED_HOST]})
    assert console.send(console.approver, approval_id).text.count(r"p<mark>\u0430</mark>ypal.com") == 3
    assert main(["approvals", "show", approval_id, "--state", console.settings.state]) == 0
    assert capsys.readouterr().out.count(r"p\u0430ypal.com") == 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gοogle", r"g\u03bfogle"),
        ("gօogle", r"g\u0585ogle"),
        ("g०ogle", r"g\u0966ogle"),
        ("pａypal", r"p\uff41ypal"),
        ("p𝖺ypal", r"p\ud835\uddbaypal"),
        ("pа\u0301ypal", "p\\u0430\u0301ypal"),
        ("ana@сор.com", r"ana@\u0441\u043e\u0440.com"),
        ("CMD-1О0", r"CMD-1\u041e0"),
        ("дοм", r"д\u03bfм"),
        ("订单pаy", r"订单p\u0430y"),
    ],
)
def test_homoglyphs_are_escaped(text, expected):
    assert escape_invisible(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "Crème brûlée, Straße, İstanbul, Hawaiʻi, 1º, 5 µm, Nguyễn",
        "Верните заказ CMD-1 в IT-отдел, отчет.pdf, 5 с, а PayPal нет",
        "Καλημέρα John",
        "注文ABCをキャンセルー 订单ID 주문ID สั่งซื้อABC",
        "طلب ١٢٣ הזמנה 12 आदेश१२",
    ],
)
def test_single_script_words_are_unchanged(text):
    assert escape_invisible(text) == text


@settings(derandomize=True)
@given(st.text('aаο订1. "\\\n\u0301'))
def test_escaped_text_decodes_to_the_original(text):
    assert json.loads(escape_invisible(format_literal(text))) == text


def render_outcome(scope):
    claim = SimpleNamespace(
        id="1",
        tool="pay",
        requester=Caller(kind="key"),
        started_at=0,
        correlation_id="2",
        arguments={},
        may_still_run=lambda now: False,
        scope=scope,
    )
    user = SimpleNamespace(is_developer=True, create_csrf_token=lambda subject: "token")
    return render_page("outcome.html", claim=claim, user=user, base_path="/", now=0).text


def test_scope_values_are_escaped_like_arguments():
    scope = {"tenant": f"<b>{SPOOFED_HOST}\n"}
    html = render_outcome(scope)
    assert r"&lt;b&gt;p<mark>\u0430</mark>ypal.com<mark>\n</mark>" in html.partition("<h3>Scope</h3>")[2]
    assert format_call("pay", {}, {}, scope).splitlines()[-2:] == [
        "  Scope:",
        r'    tenant: "<b>p\u0430ypal.com\n"',
    ]


@pytest.mark.parametrize("scope", [None, {}])
def test_an_empty_scope_has_no_heading(scope):
    assert "Scope" not in render_outcome(scope)
    assert "Scope" not in format_call("pay", {}, {}, scope)
