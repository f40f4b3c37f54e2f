"""`diff_contracts`: schema rules, safeguards, and a soundness property."""

import itertools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.support import ROOT, skip_unless
from toolcrib.protocol.contract import Contract
from toolcrib.release import diff
from toolcrib.release.diff import RULES, diff_contracts
from toolcrib.schema.traversal import walk_schema

SNAPSHOTS = ROOT.parent / "shared/data/github-mcp-snapshots"
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def build_contract(**tool):
    return Contract.from_listing({"tools": [{"name": "t", **tool}]})


def build_object(required=(), closed=True, **fields):
    schema = {"type": "object", "properties": fields, "required": list(required)}
    return schema | {"additionalProperties": False} if closed else schema


def get_change_ids(old, new, field="inputSchema"):
    return {
        change.id for change in diff_contracts(build_contract(**{field: old}), build_contract(**{field: new}))
    }


def build_tagged_object(tag, **fields):
    return build_object(["kind"], kind={"const": tag}, **fields)


# Each is also covered_rules reverse_rule, and in an output.
SCHEMA_CASES = [
    (STRING, INTEGER, "type-changed", "type-changed"),
    (INTEGER, {"type": "number"}, "type-added", "type-removed"),
    (STRING, {"anyOf": [STRING, NULL]}, "type-added", "type-removed"),
    (STRING, {}, "type-added", "type-removed"),
    ({"enum": ["a"]}, {"enum": ["a", "b"]}, "enum-widened", "enum-narrowed"),
    ({"const": "a"}, STRING, "enum-widened", "enum-narrowed"),
    (INTEGER | {"maximum": 5}, INTEGER | {"maximum": 9}, "bound-relaxed", "bound-tightened"),
    (
        {"type": "number", "exclusiveMinimum": 0},
        {"type": "number", "minimum": 0},
        "bound-relaxed",
        "bound-tightened",
    ),
    (INTEGER | {"multipleOf": 10}, INTEGER | {"multipleOf": 5}, "bound-relaxed", "bound-tightened"),
    (STRING | {"maxLength": 5}, STRING, "bound-relaxed", "bound-tightened"),
    (STRING | {"pattern": "a"}, STRING, "pattern-removed", "pattern-added"),
    (STRING | {"format": "date"}, STRING | {"format": "uuid"}, "pattern-changed", "pattern-changed"),
    (build_object(), build_object(b=STRING), "field-added.b", "field-removed.b"),
    (build_object(b=STRING), build_object(["b"], b=STRING), "field-required.b", "field-optional.b"),
    (build_object(), build_object(closed=False), "extra-fields-allowed", "extra-fields-refused"),
    ({"default": 1}, {"default": True}, "default-changed", "default-changed"),
    (STRING, STRING | {"description": "New."}, "description-changed", "description-changed"),
    (STRING, STRING | {"not": {"const": "a"}}, "unknown-change", "unknown-change"),
    (
        {"oneOf": [build_tagged_object("a")]},
        {"oneOf": [build_tagged_object("b"), build_tagged_object("a")]},
        "type-added",
        "type-removed",
    ),
]


@pytest.mark.parametrize(("old", "new", "forward_rule", "reverse_rule"), SCHEMA_CASES)
@pytest.mark.parametrize("direction", ["input", "output"])
def test_each_change_is_found_at_depth_through_references_and_unions(
    old, new, forward_rule, reverse_rule, direction
):
    def nest_schema(schema):
        rows = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Row"}}, NULL]}
        return build_object(rows=rows) | {
            "$defs": {"Row": build_object(a=schema, child={"$ref": "#/$defs/Row"})}
        }

    for before, after, expected in [(old, new, forward_rule), (new, old, reverse_rule)]:
        rule, dot, field = expected.partition(".")
        change_ids = get_change_ids(nest_schema(before), nest_schema(after), f"{direction}Schema")
        assert f"{direction}-{rule}:t.rows[].a{dot}{field}" in change_ids
        assert {change_id.partition(":")[0] for change_id in change_ids} == {f"{direction}-{rule}"}


def test_every_schema_rule_has_a_case():
    covered_rules = {rule.partition(".")[0] for case in SCHEMA_CASES for rule in case[2:]}
    assert {f"input-{rule}" for rule in covered_rules} == {
        rule for rule in RULES if rule.startswith("input-")
    }


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (build_object(a=STRING), build_object(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": STRING}}),
        ({"type": ["string", "null"]}, {"anyOf": [NULL, STRING]}),
        (STRING | {"nullable": True}, {"oneOf": [NULL, STRING]}),
        (STRING | {"enum": ["a", "b"]}, {"anyOf": [{"const": "b"}, {"const": "a"}]}),
        (INTEGER | {"exclusiveMinimum": 0}, INTEGER | {"minimum": 1.0}),
        (STRING, {"allOf": [STRING | {"minLength": 0}]}),
        (None, {"type": "object"}),
    ],
)
def test_an_equivalent_schema_is_no_change(old, new):
    assert get_change_ids(old, new) == set()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            {"not": {"$ref": "#/$defs/A"}, "$defs": {"A": STRING}},
            {"not": {"$ref": "#/$defs/A"}, "$defs": {"A": NULL}},
        ),
        (STRING, {"$ref": "#/nowhere"}),
        (STRING, {"$ref": "#"}),
        (STRING, {"type": "text"}),
        (INTEGER, INTEGER | {"minimum": "5"}),
        ({"oneOf": [INTEGER | {"maximum": 0}, INTEGER]}, {"oneOf": [INTEGER | {"maximum": 9}, INTEGER]}),
    ],
)
def test_an_unclassified_change_is_breaking(old, new):
    assert "input-unknown-change:t" in get_change_ids(old, new)
    assert RULES["input-unknown-change"].level == "breaking"


@pytest.mark.parametrize(
    ("old", "new", "expected", "level"),
    [
        ({"effect": "read"}, {"effect": "write", "same_action": []}, "effect-changed:t", "breaking"),
        ({"effect": "write"}, {"effect": "idempotent"}, "effect-changed:t", "breaking"),
        ({"effect": "read"}, {"effect": "idempotent"}, "effect-changed:t", "widening"),
        ({"roles": ["a", "b"]}, {"roles": ["a"]}, "role-removed:t.b", "widening"),
        ({}, {"roles": ["a"]}, "role-added:t.a", "breaking"),
        ({"approval": "a"}, {}, "approval-removed:t", "widening"),
        ({"approval": "a"}, {"approval": "b"}, "approval-changed:t", "widening"),
        ({"read_first": "r"}, {}, "safeguard-removed:t.read_first", "widening"),
        ({}, {"returns_secrets": True}, "safeguard-removed:t.redaction", "widening"),
        ({}, {"future_control": 1}, "unknown-change:t.future_control", "breaking"),
    ],
)
def test_safeguard_changes_have_the_expected_rule_and_level(old, new, expected, level):
    (change,) = diff_contracts(
        build_contract(_meta={"toolcrib": old}), build_contract(_meta={"toolcrib": new})
    )
    assert (change.id, change.level) == (expected, level)


def test_changes_of_tools_resources_and_prompts_are_sorted_by_level():
    old = {
        "tools": [
            {"name": "removed"},
            {"name": "t", "description": "A.", "annotations": {"readOnlyHint": True}},
        ],
        "resources": [{"uri": "db://a", "mimeType": "text/plain"}, {"uri": "db://removed"}],
        "prompts": [{"name": "t", "arguments": [{"name": "a"}]}],
    }
    new = {
        "tools": [
            {"name": "new"},
            {"name": "pay", "_meta": {"toolcrib": {"effect": "write"}}},
            {"name": "t", "description": "B."},
        ],
        "resources": [{"uri": "db://a", "mimeType": "text/html"}],
        "prompts": [{"name": "t", "arguments": [{"name": "a", "required": True}]}],
    }
    assert [
        (change.level, change.id)
        for change in diff_contracts(Contract.from_listing(old), Contract.from_listing(new))
    ] == [
        ("breaking", "tool-removed:removed"),
        ("breaking", "mime-type-changed:db://a"),
        ("breaking", "resource-removed:db://removed"),
        ("breaking", "input-field-required:prompt/t.a"),
        ("widening", "write-tool-added:pay"),
        ("widening", "annotation-changed:t.readOnlyHint"),
        ("selection", "description-changed:t"),
        ("safe", "tool-added:new"),
    ]
    assert diff_contracts(Contract.from_listing(old), Contract.from_listing({"tools": old["tools"]})) == []


def test_a_change_is_accepted_by_its_id_or_a_pattern():
    old, new = (
        build_contract(description="A.", inputSchema=build_object(a=STRING)),
        build_contract(inputSchema=build_object()),
    )
    changes = diff_contracts(
        old, new, {"description-changed:*": "Reworded.", "input-field-removed:t": "Not its id."}
    )
    assert [(change.reason, change.is_blocking) for change in changes] == [(None, True), ("Reworded.", False)]


def test_server_text_is_escaped_in_markdown():
    changes = diff_contracts(
        build_contract(description="a"), build_contract(description="x|y\n```@team <img src=x> \\|")
    )
    row = diff.format_markdown(changes).splitlines()[-1]
    assert row.replace("\\|", "").count("|") == 5
    assert "```` A description" in row


def test_shared_definitions_are_not_compared_exponentially_often():
    def build_reference_chain(description):
        levels = {
            f"L{n}": build_object(a={"$ref": f"#/$defs/L{n + 1}"}, b={"$ref": f"#/$defs/L{n + 1}"})
            for n in range(40)
        }
        return {"$ref": "#/$defs/L0", "$defs": levels | {"L40": STRING}, "description": description}

    assert get_change_ids(build_reference_chain("a"), build_reference_chain("b")) == {
        "input-description-changed:t"
    }


def test_every_pair_of_real_snapshots_is_classified():
    skip_unless(SNAPSHOTS.is_dir(), "The GitHub MCP snapshots are not beside the project.")
    contracts = {path.stem: Contract.load(path) for path in SNAPSHOTS.glob("*.json")}
    assert len(contracts) == 7
    for old, new in itertools.product(contracts.values(), repeat=2):
        changes = diff_contracts(old, new)
        removed_names = {change.subject for change in changes if change.rule == "tool-removed"}
        assert removed_names == old.tools.keys() - new.tools.keys()
        assert not [change for change in changes if "unknown" in change.rule]
        assert bool(changes) == (old is not new)
    assert "inputSchema" not in contracts["v0.24.0"].tools["get_me"]


NAMES = st.sampled_from("ab")
SMALL_INTEGERS = st.integers(0, 2)
SCALARS = [None, True, 0, 1, 2, 0.5, "", "a", "ab"]
VALUES = [
    *SCALARS,
    *([*items] for size in range(3) for items in itertools.product([1, "a"], repeat=size)),
    *({name: value} for name in "ab" for value in [*SCALARS, [1], {}, {"a": 1}]),
    *({"a": a, "b": b} for a, b in itertools.product([0, "a", None], repeat=2)),
    {},
]
TYPES = st.sampled_from(["null", "boolean", "integer", "number", "string", "array", "object"])


def build_keyword_strategies(schemas):
    fields = st.dictionaries(NAMES, schemas)
    return {
        "type": TYPES | st.lists(TYPES, min_size=1, max_size=3, unique=True),
        "enum": st.lists(st.sampled_from(SCALARS), min_size=1, max_size=3),
        **dict.fromkeys(
            ["minimum", "exclusiveMaximum", "minLength", "maxLength", "maxItems", "minProperties"],
            SMALL_INTEGERS,
        ),
        "multipleOf": st.sampled_from([0.5, 1, 2]),
        "pattern": NAMES,
        "uniqueItems": st.booleans(),
        "required": st.lists(NAMES, unique=True),
        "properties": fields,
        "patternProperties": fields,
        **dict.fromkeys(["items", "additionalProperties", "not"], schemas | st.booleans()),
        **dict.fromkeys(
            ["anyOf", "oneOf", "allOf", "prefixItems"], st.lists(schemas, min_size=1, max_size=2)
        ),
    }


def build_schema_strategy(schemas):
    strategies = build_keyword_strategies(schemas)
    names = st.lists(st.sampled_from(sorted(strategies)), max_size=3, unique=True)
    return names.flatmap(
        lambda keywords: st.fixed_dictionaries({name: strategies[name] for name in keywords})
    )


SCHEMAS = build_schema_strategy(build_schema_strategy(build_schema_strategy(st.builds(dict))))
EDIT_STRATEGIES = build_keyword_strategies(build_schema_strategy(st.builds(dict)))


@settings(max_examples=600)
@given(SCHEMAS, st.data())
def test_a_non_breaking_change_keeps_valid_inputs_valid(old, data):
    new = json.loads(json.dumps(old))
    subschema = data.draw(st.sampled_from(walk_schema(new)))
    keyword = data.draw(st.sampled_from(sorted(subschema) * 8 + sorted(EDIT_STRATEGIES)))
    if keyword in subschema and data.draw(st.booleans()):
        del subschema[keyword]
    else:
        subschema[keyword] = data.draw(EDIT_STRATEGIES[keyword])

    changes = diff_contracts(
        build_contract(inputSchema=build_object(x=old)), build_contract(inputSchema=build_object(x=new))
    )
    if all(change.level != "breaking" for change in changes):
        # A new optional field is safe, though a caller could have sent that name undeclared.
        added_keys = [f'"{change.path[-1]}":' for change in changes if change.rule == "input-field-added"]
        before, after = Draft202012Validator(old), Draft202012Validator(new)
        declared = [value for value in VALUES if not any(name in json.dumps(value) for name in added_keys)]
        assert [value for value in declared if before.is_valid(value) and not after.is_valid(value)] == []
