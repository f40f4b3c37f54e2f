"""What a write refuses although a read would accept it."""

import json
from datetime import date
from typing import Annotated, Any
from urllib.parse import quote

import pytest
from pydantic import BaseModel, Field

from tests.importers.test_imported import build_imported_client
from tests.support.probes import serve_tool

Customer = Annotated[str, Field(pattern=r"^C-\d+$")]
MARKER = "(REDACTED:password)"


class Filter(BaseModel):
    before: date | None = None


def serve_purge(effect):
    calls = []

    def purge(
        customer: Customer | None = None,
        limit: int = 100,
        filters: list[Filter] | None = None,
        note: str = "none",
        config: Any = None,
    ) -> None:
        calls.append({"customer": customer, "limit": limit, "note": note})

    options = {"same_action": ["customer"]} if effect == "write" else {}
    return serve_tool(purge, effect=effect, **options), calls


@pytest.mark.parametrize("effect", ["write", "idempotent"])
@pytest.mark.parametrize(
    ("arguments", "field"),
    [
        ({"customer": ""}, "customer"),
        ({"customer": "null"}, "customer"),
        ({"customer": " "}, "customer"),
        ({"limit": ""}, "limit"),
        ({"filters": ""}, "filters"),
        ({"filters": [{"before": ""}]}, "filters[0].before"),
        ({"filters": '[{"before": ""}]'}, "filters[0].before"),
    ],
)
def test_blank_text_never_selects_the_default_of_a_write(effect, arguments, field):
    client, calls = serve_purge(effect)
    error = client.call("probe", **arguments).error
    assert (error["error"], error["details"]["fields"], calls) == ("INVALID_ARGUMENT", [field], [])


def test_a_write_accepts_null_and_blank_text_that_is_a_valid_value():
    client, calls = serve_purge("write")
    assert client.call("probe", customer=None, limit=None, note="").error is None
    assert calls == [{"customer": None, "limit": 100, "note": ""}]


def test_a_read_still_treats_blank_text_as_absent():
    client, calls = serve_purge("read")
    client.call("probe", customer="", limit="")
    assert calls == [{"customer": None, "limit": 100, "note": "none"}]


@pytest.mark.parametrize("field", [{"type": "string", "enum": ["open"]}, {"type": "integer"}])
def test_an_imported_write_refuses_a_blank_filter(field):
    schema = {"type": "object", "properties": {"status": field}}
    assert build_imported_client(schema, effect="idempotent").call("t", status="").error["details"][
        "fields"
    ] == ["status"]
    assert build_imported_client(schema).call("t", status="").data == {}


@pytest.mark.parametrize(
    ("config", "field"),
    [
        ({"host": "db2", "password": MARKER}, "config.password"),
        ([[1], {"a": {}}, [f"postgres://bob:{MARKER}@db"]], "config[2][0]"),
        ({MARKER: 1}, f"config.{MARKER}"),
        (json.dumps({"password": MARKER}), "config"),
        (quote(MARKER), "config"),
        (quote(quote(MARKER)), "config"),
        ("(REDACTED%3apassword)", "config"),
        (r'{"password": "\u0028REDACTED\u003Apassword)"}', "config"),
        (json.dumps(r'"\u0028\u0052EDACTED:password)"'), "config"),
        (quote(r"\u0028REDACTED:password)"), "config"),
    ],
)
def test_a_write_refuses_a_redaction_marker(config, field):
    client, calls = serve_purge("write")
    error = client.call("probe", config=config).error
    assert (error["error"], calls) == ("INVALID_ARGUMENT", [])
    assert error["details"]["fields"] == [field]
    imported = build_imported_client({"type": "object", "properties": {"config": {}}}, effect="idempotent")
    assert imported.call("t", config=config).error["details"]["fields"] == [field]


@pytest.mark.parametrize(("effect", "note"), [("read", MARKER), ("write", "The name was (REDACTED).")])
def test_a_read_may_hold_a_marker_and_a_write_similar_text(effect, note):
    client, calls = serve_purge(effect)
    assert client.call("probe", note=note).error is None
    assert calls[0]["note"] == note
