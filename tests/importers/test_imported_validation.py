"""Validation against imported schemas. An exponential case fails by the test timeout."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from jsonschema import Draft202012Validator

from tests.importers.test_imported import build_imported_client
from tests.release.test_diff import SCHEMAS, VALUES
from toolcrib import Approval, Suite
from toolcrib.emulator.extension import create_streamable_session, decode_headers
from toolcrib.importers.tool import ImportedTool, build_published_schema
from toolcrib.protocol import jsonrpc
from toolcrib.schema.exact_json import get_source_text
from toolcrib.schema.validation import Validator
from toolcrib.testing import Client

SENTENCE = "Please deliver the parcel to the loading dock tomorrow, thanks"


def wrap_field(field, **keywords):
    return {"type": "object", "properties": {"x": field}, **keywords}


def get_invalid_fields(client, value):
    error = client.call("t", x=value).error
    assert error["error"] == "INVALID_ARGUMENT"
    return error["details"]["fields"]


@pytest.mark.parametrize(
    ("pattern", "valid", "invalid"),
    [
        (r"^([a-zA-Z0-9]+ ?)*$", "two words", SENTENCE),
        (r"^(?!admin)([a-zA-Z0-9]+ ?)*$", "two words", SENTENCE),
        (r"^(?!admin)[a-z]+$|^0$", "bob", "bob\n"),
        (r"^(?=.*\d)\w+$", "a1", "a\u0661"),
        (r"^(?=.)\p{L}+$", "été", "é1"),
        (r"^\p{L}+$", "été", "é1"),
        (r"^[\w-.]+$", "a-b.c", "a b"),
        (r"^(a|b)\1$", "aa", "ab"),
    ],
)
@pytest.mark.parametrize("kind", ["string", ["string", "integer"]])
def test_a_pattern_is_enforced_without_hanging(pattern, valid, invalid, kind):
    client = build_imported_client(wrap_field({"type": kind, "pattern": pattern}))
    assert client.call("t", x=valid).data == {"x": valid}
    assert get_invalid_fields(client, invalid) == ["x"]


def test_slow_matches_share_one_timeout_and_never_pass():
    slow = {"type": "string", "not": {"pattern": r"^(?!x)(a|aa)+$"}}
    error = (
        build_imported_client(wrap_field({"type": "array", "items": slow}))
        .call("t", x=["a" * 80 + "!"] * 3000)
        .error
    )
    assert "timed out" in error["message"]
    assert error["details"]["fields"] == ["x[0]"]


def test_an_invalid_pattern_refuses_only_the_calls_that_need_it():
    client = build_imported_client(wrap_field({"type": "string", "pattern": "(["}))
    assert client.call("t").error is None
    assert "([ is not a valid regular expression" in client.call("t", x="a").error["message"]


@pytest.mark.parametrize("pattern", [r"^([a-z]+ ?)*$", r"^(?!_)([a-z]+ ?)*$"])
def test_patterns_of_property_names_are_enforced(pattern):
    field = {"patternProperties": {pattern: {"type": "integer"}}, "additionalProperties": False}
    client = build_imported_client(wrap_field(field))
    assert client.call("t", x={"a b": 1}).error is None
    assert get_invalid_fields(client, {"a b": "one"}) == ["x.a b"]
    assert get_invalid_fields(client, {"a" * 50 + ",": 1}) == ["x." + "a" * 50 + ","]


@pytest.mark.parametrize("keyword", ["oneOf", "anyOf", "allOf"])
def test_a_recursive_schema_is_validated_at_any_depth(keyword):
    node = {"$ref": "#/$defs/node"}
    kinds = [{"type": "string"}] * 3 if keyword == "allOf" else [{"const": kind} for kind in "abc"]
    parts = [
        {"type": "object", "properties": {"child": node, "kind": kind, "size": {"minimum": 1}}}
        for kind in kinds
    ]
    client = build_imported_client(wrap_field(node, **{"$defs": {"node": {keyword: parts}}}))
    valid, invalid = {"kind": "c", "size": 1}, {"kind": "c", "size": 0}
    for _ in range(50):
        valid, invalid = {"child": valid, "kind": "c"}, {"child": invalid, "kind": "c"}
    assert client.call("t", x=valid).error is None
    assert get_invalid_fields(client, invalid) == ["x" + ".child" * 50 + ".size"]


@pytest.mark.parametrize("build_item", [lambda index: {"id": index}, lambda index: 10**30 + index])
def test_unique_items_of_a_long_list(build_item):
    client = build_imported_client(wrap_field({"type": "array", "uniqueItems": True}), max_result_bytes=10**6)
    items = [build_item(index) for index in range(20_000)]
    assert client.call("t", x=items).error is None
    assert get_invalid_fields(client, [*items, items[0]]) == ["x"]


def test_malformed_annotations_and_older_drafts_are_understood():
    field = {"type": "number", "minimum": 0, "exclusiveMinimum": True, "required": True, "examples": {}}
    client = build_imported_client(wrap_field(field, **{"$schema": "urn:example:dialect", "title": None}))
    assert client.call("t", x=1).error is None
    assert get_invalid_fields(client, 0) == ["x"]


@pytest.mark.parametrize("field", [{"type": "file"}, {"maxLength": "3"}, {"multipleOf": 0}])
def test_a_malformed_rule_refuses_only_the_calls_that_need_it(field):
    client = build_imported_client(wrap_field({"allOf": [{"not": {"not": field}}]}))
    assert client.call("t").error is None
    assert f"rule {next(iter(field))} is malformed" in client.call("t", x="a").error["message"]


def test_a_reference_to_a_file_is_not_read(tmp_path):
    (tmp_path / "other.json").write_text("false")
    client = build_imported_client(wrap_field({"not": {"$ref": (tmp_path / "other.json").as_uri()}}))
    assert "is outside the document" in client.call("t", x=1).error["message"]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(SCHEMAS)
def test_the_validator_agrees_with_an_independent_one(schema):
    validator, reference = Validator(schema), Draft202012Validator(schema)
    for value in VALUES:
        violations = validator.find_violations(value, 10)
        assert (not violations) == reference.is_valid(value)
        assert ((), "does not match the schema") not in violations


def build_note_branch(note_type):
    return {"type": "object", "properties": {"note": {"type": note_type}, "size": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        (wrap_field({"type": ["string", "null"]}), {"x": None}),
        (wrap_field({"properties": {"a": {}}}), {"x": None}),
        (wrap_field({"items": {"type": "string"}}), {"x": None}),
        (
            wrap_field({"type": "array", "items": build_note_branch(["string", "null"])}),
            {"x": [{"note": None}]},
        ),
        ({"anyOf": [build_note_branch(["string", "null"]), wrap_field({})]}, {"note": None}),
    ],
)
def test_null_is_kept_where_the_source_schema_accepts_it(schema, arguments):
    assert build_imported_client(schema, effect="idempotent").call("t", **arguments).data == arguments


def test_a_union_prefers_the_branch_that_keeps_a_null():
    field = {"anyOf": [build_note_branch("string"), build_note_branch(["string", "null"])]}
    result = build_imported_client(wrap_field(field)).call("t", x={"note": None, "size": "1"})
    assert result.data == {"x": {"note": None, "size": 1}}


class NumberTool:
    """An imported tool that records the source text of its argument `x`."""

    def __init__(self, field, **options):
        self.received = []

        async def send(**arguments):
            self.received.append(get_source_text(arguments["x"]))

        schema = wrap_field(field)
        suite = Suite("s")
        options = {"name": "t", "suite": "s", "explicit_description": "T.", "effect": "write"} | options
        suite.definitions.append(
            ImportedTool(
                function=send,
                published_input=build_published_schema(schema),
                load_input=lambda: schema,
                **options,
            )
        )
        self.client = Client(suite)

    def send_json(self, number):
        """Return the error, or None. `Client.call` would round the number before sending it."""
        params = f'{{"name": "t", "arguments": {{"x": {number}}}}}'
        body = f'{{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {params}}}'
        headers = decode_headers([(k.encode(), v.encode()) for k, v in self.client._headers.items()])
        answer = self.client._extension.handle_message(
            jsonrpc.parse_message(body.encode()), create_streamable_session(headers)
        )
        result = json.loads(self.client.run(answer))["result"]
        return json.loads(result["content"][0]["text"]) if result.get("isError") else None


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("field", [{"type": "number"}, {}, {"type": ["integer", "number", "string"]}])
@pytest.mark.parametrize("number", ["12345678901234567.89", "1.00000000000000000001"])
def test_the_function_gets_every_digit(number, field, background):
    tool = NumberTool(field, background=background)
    assert tool.send_json(number) is None
    tool.client.finish()
    assert tool.received == [number]


def test_a_number_sent_as_text_keeps_every_digit():
    tool = NumberTool({"type": "number"})
    assert tool.client.call("t", x=Decimal("12345678901234567.89")).error is None
    assert tool.received == ["12345678901234567.89"]


@pytest.mark.parametrize(
    ("field", "number"),
    [
        ({"type": "number", "maximum": 100}, "100.00000000000000000001"),
        ({"type": "number", "multipleOf": 0.01}, "12345678901234567.891"),
        ({"type": "number", "enum": [0.1]}, "0.10000000000000000001"),
        ({"type": "integer"}, "1.00000000000000000001"),
        ({}, "1e-999999999"),
        ({}, "1e999"),
    ],
)
def test_rules_apply_to_the_exact_value(field, number):
    tool = NumberTool(field)
    assert (tool.send_json(number)["error"], tool.received) == ("INVALID_ARGUMENT", [])


def test_numbers_are_the_same_action_only_if_they_are_equal():
    tool = NumberTool({"type": "number"})
    for number in ("12345678901234567.89", "12345678901234567.88", "1.5"):
        assert tool.send_json(number) is None
    for number in ("12345678901234567.890", "1.50"):
        assert tool.send_json(number)["error"] == "DUPLICATE_CALL"


def test_an_approver_sees_every_digit():
    tool = NumberTool({"type": "number"}, approval=Approval(role="approver"))
    approval_id = tool.send_json("12345678901234567.89")["details"]["approval_id"]
    request = tool.client.run(tool.client.server.approvals.get(approval_id))
    assert request.arguments == {"x": "12345678901234567.89"}
