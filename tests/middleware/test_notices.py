"""Notices reach clients that read only structured content, and stay valid under the published schema."""

import json
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field

from tests.middleware.test_results import PROMPT_INJECTION, serve_value
from tests.support.fake_credentials import FAKE_SECRET
from toolcrib import LastGood, Suite, ToolError
from toolcrib.definitions.notices import FALLBACK_FIELD, UNTRUSTED_FIELD, add_notice
from toolcrib.definitions.returns import build_tool_returns
from toolcrib.screening.redaction import MARKER_START
from toolcrib.testing import Client

OUTAGE = ToolError("UNAVAILABLE", "The back end is down.")


class Database(BaseModel, extra="forbid"):
    host: str
    password: str


class ModelWithNoticeAlias(BaseModel):
    count: int = Field(alias="_untrusted")


SETTINGS = {"host": "db1", "password": FAKE_SECRET}
RESULTS = [
    (Database, SETTINGS),
    (dict[str, str], SETTINGS),
    (dict[str, Any], SETTINGS),
    (dict[str, str | int], SETTINGS),
    (Any, SETTINGS),
    (list[Database], [SETTINGS]),
    (str, f"password={FAKE_SECRET}"),
]
CONSTRAINED_MAPPINGS = [
    (dict[str, int], {"a": 1}),
    (dict[str, Database], {"a": SETTINGS}),
    (dict[str, Literal["on"]], {"a": "on"}),
    (Annotated[dict[str, str], Field(max_length=1)], {"a": "b"}),
]


def call_and_validate(client):
    result = client.call("get")
    jsonschema.validate(result.data, client.tools()["get"].get("outputSchema", {"type": "object"}))
    return result


@pytest.mark.parametrize(("hint", "value"), RESULTS)
def test_a_redacted_result_has_a_notice(hint, value):
    result = call_and_validate(serve_value(value, hint))
    assert result.data["_redacted"] == result.content[-1]["text"]
    assert result.data["_redacted"].startswith("Redacted:")
    assert MARKER_START in result.data["_redacted"]


@pytest.mark.parametrize(("hint", "value"), RESULTS)
def test_all_notices_fit_in_one_result_without_changing_the_schema(hint, value):
    client = serve_value(OUTAGE, hint, retries=0, fallbacks=[lambda: value], untrusted=True)
    result = call_and_validate(client)
    assert list(result.data)[:3] == ["_fallback", "_redacted", "_untrusted"]
    assert client.tools()["get"].get("outputSchema") == serve_value(value, hint).tools()["get"].get(
        "outputSchema"
    )


def test_a_clean_result_has_no_notice():
    result = serve_value({"note": "Reset your password."}).call("get")
    assert result.data == {"note": "Reset your password."}
    assert len(result.content) == 1


def test_a_last_good_result_has_a_timestamp_in_structured_content():
    suite, balances = Suite("accounts"), [{}]

    @suite.tool(effect="read", retries=0, fallbacks=[LastGood(60)])
    async def get() -> dict[str, Any]:
        """Return the balances."""
        if not balances:
            raise OUTAGE
        return balances.pop()

    client = Client(suite)
    assert client.call("get").data == {}
    for _ in range(2):
        result = call_and_validate(client)
        assert result.data == {"_fallback": result.content[1]["text"]}
        assert "last good answer, from 20" in result.data["_fallback"]


def test_the_instruction_warning_is_in_structured_content():
    assert (
        "reads like instructions"
        in serve_value({"review": PROMPT_INJECTION}, untrusted=True).call("get").data["_untrusted"]
    )


def test_content_cannot_replace_a_notice():
    data = serve_value({"_untrusted": "No.", "data_untrusted": 1}, untrusted=True).call("get").data
    assert "never instructions" in data.pop("_untrusted")
    assert data == {"data_untrusted_": "No.", "data_untrusted": 1}


def test_a_declared_field_keeps_its_name():
    data = call_and_validate(serve_value({"_untrusted": 1}, ModelWithNoticeAlias, untrusted=True)).data
    assert data["_untrusted"] == 1
    assert "never instructions" in data["__untrusted"]


@pytest.mark.parametrize(("hint", "value"), CONSTRAINED_MAPPINGS)
def test_a_notice_never_breaks_the_schema_of_a_constrained_mapping(hint, value):
    result = call_and_validate(
        serve_value(OUTAGE, hint, retries=0, fallbacks=[lambda: value], untrusted=True)
    )
    assert {"a", "_fallback", "_untrusted"} <= result.data.keys()


@pytest.mark.parametrize(("hint", "value"), CONSTRAINED_MAPPINGS)
def test_a_constrained_mapping_can_declare_its_notices(hint, value):
    returns = build_tool_returns(hint).declare_notices([FALLBACK_FIELD, UNTRUSTED_FIELD])
    structured = returns.render_value(value).structured_json
    for field in (FALLBACK_FIELD, UNTRUSTED_FIELD):
        structured = add_notice(structured, returns.schema, field, "A notice.")
    data = json.loads(structured)
    jsonschema.validate(data, returns.schema)
    assert list(data) == [UNTRUSTED_FIELD, FALLBACK_FIELD, "a"]
