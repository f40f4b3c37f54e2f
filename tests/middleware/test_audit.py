import asyncio
import json
import logging

import pytest
from hypothesis import given
from hypothesis import strategies as st

from toolcrib import Approval, Caller, Server, Suite, ToolError
from toolcrib.config.settings import Settings
from toolcrib.telemetry.audit import digest_arguments
from toolcrib.testing import Client

pytestmark = pytest.mark.slow

suite = Suite("audit")


@suite.tool(effect="read")
async def echo(text: str) -> str:
    """Return the text."""
    if text == "missing":
        raise ToolError("NOT_FOUND", "No such thing.")
    return text


@suite.tool(effect="write", approval=Approval(role="approve"))
async def pay(amount: int) -> str:
    """Pay."""
    return "paid"


@suite.tool(effect="write", timeout=0.3)
async def stall() -> str:
    """Stall."""
    await asyncio.sleep(0.5)
    return "late"


@suite.resource("notes://{name}")
async def read_note(name: str) -> str:
    """A note."""
    return name


@pytest.fixture
def read_records(caplog):
    caplog.set_level(logging.INFO, "toolcrib.audit")
    return lambda: [json.loads(each.getMessage()) for each in caplog.records if each.name == "toolcrib.audit"]


def select_fields(read_records, *names):
    return [tuple(record[name] for name in names) for record in read_records()]


def test_each_call_has_one_record_and_no_record_contains_an_argument(read_records):
    client = Client(suite)
    client.call("echo", text="private")
    failed_result = client.call("echo", text="missing")
    client.call("echo", text="private", private=1)
    client.read("notes://private")

    assert select_fields(read_records, "kind", "tool", "caller", "status", "error_code", "executed") == [
        ("tool", "echo", "key", "ok", None, True),
        ("tool", "echo", "key", "error", "NOT_FOUND", True),
        ("tool", "echo", "key", "error", "INVALID_ARGUMENT", False),
        ("resource", "read_note", "key", "ok", None, True),
    ]
    assert read_records()[1]["correlation_id"] == failed_result.error["correlation_id"]
    assert len(set(select_fields(read_records, "arguments_digest"))) == 4
    assert "private" not in str(read_records())


def test_records_follow_a_write_from_its_approval_to_its_replay(read_records):
    client = Client(suite, headers={"Idempotency-Key": "one"})
    approval_result = client.call("pay", amount=1)
    client.approve(approval_result)
    client.call("pay", amount=1)
    client.call("pay", amount=1)

    approval_id = approval_result.error["details"]["approval_id"]
    assert select_fields(read_records, "executed", "served_from", "approval_id", "approval_decision") == [
        (False, "function", approval_id, "pending"),
        (True, "function", approval_id, "approved"),
        (False, "replay", None, None),
    ]
    assert set(select_fields(read_records, "effect", "approval_required")) == {("write", True)}


def test_a_write_that_outlives_its_call_is_recorded_once_as_unknown(read_records):
    client = Client(suite)
    client.call("stall")
    client.finish()

    assert select_fields(read_records, "error_code", "executed") == [("OUTCOME_UNKNOWN", True)]
    assert read_records()[0]["attempt_id"]


def test_a_cancelled_write_is_recorded_with_executed_unknown(read_records):
    client = Client(suite)

    async def cancel_call():
        task = asyncio.ensure_future(client.server.call_tool("stall"))
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])

    client.run(cancel_call())
    assert select_fields(read_records, "error_code", "executed") == [("CANCELLED", None)]


def test_control_characters_in_an_identity_are_escaped_in_the_log_line(caplog, read_records):
    client_id = 'x"\n{"audit":1}\u2028\x1b\x85'
    Client(suite).acting_as(Caller(object_id="a", tenant_id="t", client_id=client_id)).call("echo", text="")

    assert select_fields(read_records, "caller", "caller_kind", "client") == [("t/a", "user", client_id)]
    assert caplog.messages[-1].isprintable()


def test_on_azure_the_root_logger_level_does_not_drop_records(caplog, read_records, tmp_path):
    logging.getLogger("toolcrib.audit").setLevel(logging.NOTSET)
    assert logging.getLogger().level == logging.WARNING

    async def call_echo():
        async with Server(
            suite, settings=Settings(on_azure=True, state=str(tmp_path / "state.db"))
        ) as server:
            await server.call_tool("echo", {"text": "a"})

    asyncio.run(call_echo())

    assert select_fields(read_records, "status", "caller") == [("ok", "key")]


JSON_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
JSON_VALUES = st.recursive(
    JSON_SCALARS, lambda children: st.lists(children) | st.dictionaries(st.text(), children), max_leaves=10
)


def reverse_keys(value):
    if isinstance(value, dict):
        return {key: reverse_keys(value[key]) for key in reversed(value)}
    return [reverse_keys(item) for item in value] if isinstance(value, list) else value


@given(st.dictionaries(st.text(), JSON_VALUES))
def test_the_digest_ignores_the_order_of_keys_and_nothing_else(arguments):
    assert (
        digest_arguments(arguments)
        == digest_arguments(reverse_keys(arguments))
        != digest_arguments({"other": arguments})
    )
