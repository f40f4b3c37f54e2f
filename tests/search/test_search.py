import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import azure.functions as func
import pytest

from tests.support.issuer import Issuer
from toolcrib import Approval, Caller, DefinitionError, RateLimit, Suite, register
from toolcrib.config import settings
from toolcrib.protocol.contract import Contract
from toolcrib.search import finder
from toolcrib.testing import Client, ProtocolError

BUILTIN_TOOLS = {"tool_search", "call_tool", "call_write_tool"}


def build_shop_suite():
    suite = Suite("shop")

    @suite.tool(effect="read", pinned=True, rate_limit=RateLimit(2, per=60))
    def ping() -> str:
        """Check the connection."""
        return "pong"

    @suite.tool(effect="read", search_text="parcel whereabouts")
    def get_order(order_id: str, password: str = "hunter2hunter2") -> dict[str, str]:
        """Return one order."""
        return {"order_id": order_id}

    @suite.tool(effect="write", same_action=["order_id", "amount"], roles=["refunds"])
    def refund_order(order_id: str, amount: Decimal) -> str:
        """Refund an order."""
        return str(amount)

    @suite.tool(effect="idempotent", approval=Approval(role="boss"))
    def close_shop() -> str:
        """Close the shop."""
        return "closed"

    @suite.tool(effect="read", background=True)
    def build_report() -> int:
        """Build the yearly report."""
        return 7

    @suite.tool(effect="read", max_result_bytes=300_000)
    def export(size: int) -> str:
        """Export everything."""
        return "a " * (size // 2)

    return suite


@pytest.fixture
def client():
    return Client(build_shop_suite(), search=True, roles=["refunds"])


def search_tools(client, query, **arguments):
    return [tool["name"] for tool in client.call("tool_search", query=query, **arguments).data["tools"]]


def build_single_tool_suite(name, *, suite_is_pinned=False, **options):
    suite = Suite("other", pinned=suite_is_pinned)
    suite.tool(**{"effect": "read", "name": name, "description": "Feed the cat."} | options)(lambda: "fed")
    return suite


def disable_tool(client, name):
    client.run(client.server.switches.disable(name, by="a test", reason=""))
    client.advance(6)


def test_only_pinned_and_builtin_tools_are_listed(client):
    assert set(client.tools()) == BUILTIN_TOOLS | {"ping", "get_task"}
    with pytest.raises(ProtocolError):
        client.call("get_order", order_id="1")
    suites = (
        build_single_tool_suite("a", suite_is_pinned=True),
        build_single_tool_suite("b", suite_is_pinned=True, pinned=False),
    )
    assert set(Client(*suites, search=True).tools()) == BUILTIN_TOOLS | {"a"}


@pytest.mark.parametrize(
    ("name", "dispatcher"),
    [("get_order", "call_tool"), ("build_report", "call_tool"), ("close_shop", "call_write_tool")],
)
def test_a_search_result_equals_the_listing_entry(client, name, dispatcher):
    listed = Client(build_shop_suite()).tools()[name]
    (entry,) = client.call("tool_search", query=name, limit=1).data["tools"]
    assert entry == {key: listed[key] for key in ("name", "description", "inputSchema")} | {
        "call_with": dispatcher
    }


def test_search_text_finds_a_tool_and_is_never_shown(client):
    result = client.call("tool_search", query="my parcels")
    assert [tool["name"] for tool in result.data["tools"]] == ["get_order"]
    assert "whereabouts" not in result.text + client.read("toolcrib://catalog")
    assert search_tools(client, "zebra") == []


def test_result_count_query_length_and_result_size_are_limited():
    client = Client(*(build_single_tool_suite(f"feed_{number}") for number in range(20)), search=True)
    assert (len(search_tools(client, "cat")), len(search_tools(client, "cat", limit=10))) == (5, 10)
    for invalid in ({"query": "cat", "limit": 11}, {"query": "cat " * 1000}):
        assert client.call("tool_search", **invalid).error["error"] == "INVALID_ARGUMENT"
    verbose_client = Client(
        *(build_single_tool_suite(f"t{number}", description="cat " * 10_000) for number in range(5)),
        search=True,
    )
    assert len(search_tools(verbose_client, "cat")) == 2


def test_a_caller_finds_and_is_offered_only_what_it_may_use(client):
    def get_suggestions(client):
        error = client.call("call_write_tool", name="refund_ordre").error
        assert error["error"] == "NOT_FOUND"
        return error.get("details", {}).get("suggestions", [])

    unauthorized_client = client.acting_as(Caller(kind="key"))
    assert search_tools(client, "refund")[0] == get_suggestions(client)[0] == "refund_order"
    assert "refund_order" not in search_tools(unauthorized_client, "refund_order") + get_suggestions(
        unauthorized_client
    )
    assert unauthorized_client.call("call_write_tool", name="refund_order").error["error"] == "FORBIDDEN"
    disable_tool(client, "refund_order")
    assert "refund_order" not in search_tools(client, "refund_order") + get_suggestions(client)
    assert client.call("call_write_tool", name="refund_order").error["error"] == "TOOL_DISABLED"


def test_a_disabled_dispatcher_rejects_calls(client):
    disable_tool(client, "call_write_tool")
    assert client.call("call_write_tool", name="close_shop").error["error"] == "TOOL_DISABLED"
    assert client.call("call_tool", name="ping").text == "pong"


def test_call_tool_only_reads_and_no_dispatcher_calls_a_dispatcher(client):
    for name in ("refund_order", "close_shop"):
        assert "call_write_tool" in client.call("call_tool", name=name).error["message"]
    assert client.call("call_write_tool", name="PING").text == "pong"
    assert client.call("call_write_tool", name="call_tool").error["error"] == "NOT_FOUND"


@pytest.mark.parametrize(
    "arguments", [{}, None, "", "{broken", [1], {"order_id": None}, {"order_id": "1", "x": 1}]
)
def test_invalid_arguments_get_a_structured_error(client, arguments):
    assert (
        client.call("call_tool", name="get_order", arguments=arguments).error["error"] == "INVALID_ARGUMENT"
    )


def test_decimals_keep_their_digits_as_text_or_as_an_object():
    app = func.FunctionApp()
    suite = Suite("s")

    @suite.tool(effect="read")
    def echo(amount: Decimal) -> str:
        """Echo."""
        return str(amount)

    register(app, suite, search=True, ignore_arguments=["callId"])
    client, arguments = Client(app), '{"amount": 12345678901234567.10}'
    assert (
        client.call("call_tool", name="echo", arguments=arguments, callId="1").text == "12345678901234567.10"
    )
    (dispatcher,) = (each for each in app.get_functions() if each.get_function_name() == "tool_call_tool")
    payload = '{"arguments": {"name": "echo", "arguments": SENT}}'.replace("SENT", arguments)
    assert "12345678901234567.10" in client.run(dispatcher.get_user_function()(payload))


def test_each_call_has_one_audit_record_and_the_callers_headers(client, caplog):
    caplog.set_level(logging.INFO, "toolcrib.audit")
    trace = "ab" * 16
    keyed = client.with_headers({"Idempotency-Key": "key-12345", "traceparent": f"00-{trace}-{'cd' * 8}-01"})
    for name in ("refund_order", "refund_order", "nothing"):
        keyed.call("call_write_tool", name=name, arguments={"order_id": "1", "amount": 5})

    records = [json.loads(each.getMessage()) for each in caplog.records if each.name == "toolcrib.audit"]
    assert [(each["tool"], each["served_from"], each["trace_id"]) for each in records] == [
        ("refund_order", "function", trace),
        ("refund_order", "replay", trace),
        ("call_write_tool", "function", trace),
    ]


def test_a_tool_keeps_its_size_limit_rate_limit_and_approval(client):
    assert len(client.call("call_tool", name="export", arguments={"size": 200_000}).text) == 200_000
    assert (
        client.call("call_tool", name="export", arguments={"size": 400_000}).error["details"]["limit"]
        == 300_000
    )
    assert [client.call("ping").text, client.call("call_tool", name="ping").text] == ["pong", "pong"]
    assert client.call("call_tool", name="ping").error["error"] == "RATE_LIMITED"
    client.approve(client.call("call_write_tool", name="close_shop"))
    assert client.call("call_write_tool", name="close_shop").text == "closed"


def test_a_background_tool_is_followed_with_get_task(client):
    task_id = client.call("call_tool", name="build_report").data["task_id"]
    client.finish()
    assert client.call("get_task", task_id=task_id).data["result"] == {"result": 7}


def test_the_catalog_holds_hidden_tools_as_they_would_be_listed(client):
    hidden = json.loads(client.read("toolcrib://catalog"))["tools"]
    combined = Contract.from_listing(
        {"tools": hidden + [t for t in client.tools().values() if t["name"] not in BUILTIN_TOOLS]}
    )
    assert (
        combined.digest
        == Contract.from_listing({"tools": list(Client(build_shop_suite()).tools().values())}).digest
    )


def test_under_entra_the_catalog_needs_a_token_on_a_host_that_checks_none(tmp_path, caplog):
    client = Client(build_shop_suite(), search=True, headers={"Host": "localhost:7071"})
    with Issuer() as issuer:
        entra = settings.load_settings(issuer.get_environment(), tmp_path).entra
        client.server.settings = replace(client.server.settings, entra=entra)
        with pytest.raises(ProtocolError):
            client.read("toolcrib://catalog")
        assert "UNAUTHENTICATED" in caplog.text

        authorized = client.with_headers({"Authorization": f"Bearer {issuer.issue_access_token()}"})
        assert "get_order" in authorized.read("toolcrib://catalog")


def test_the_catalog_holds_5000_tools():
    client = Client(*(build_single_tool_suite(f"feed_{number}") for number in range(5000)), search=True)
    assert len(json.loads(client.read("toolcrib://catalog"))["tools"]) == 5000


def test_a_second_register_call_still_rejects_invalid_tools():
    app = func.FunctionApp()
    register(app, build_single_tool_suite("before"))
    register(app, build_single_tool_suite("first"), search=True)
    register(app, build_single_tool_suite("second"), search=True)
    register(app, build_single_tool_suite("after"))
    for search in (True, False):
        for invalid in (
            build_single_tool_suite("FIRST"),
            build_single_tool_suite("call_tool"),
            build_single_tool_suite("a b"),
            build_single_tool_suite("x", search_text=["a"]),
        ):
            with pytest.raises(DefinitionError):
                register(app, invalid, search=search)

    client = Client(app)
    assert set(client.tools()) == BUILTIN_TOOLS | {"before", "after"}
    assert set(search_tools(client, "cat")) == {"before", "first", "second", "after"}


def test_the_index_is_built_once_and_off_the_event_loop(client, monkeypatch):
    threads, build = [], finder._build_keyword_index
    monkeypatch.setattr(
        finder,
        "_build_keyword_index",
        lambda tools: threads.append(threading.current_thread()) or build(tools),
    )
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: search_tools(client, "yearly"), range(8))) == [["build_report"]] * 8
    assert [thread.name != "toolcrib-testing" for thread in threads] == [True]
