"""Subschema traversal and JSON pointer resolution."""

from copy import deepcopy

import pytest

from toolcrib.schema.traversal import (
    COMPOSITION_KEYWORDS,
    iter_subschemas,
    map_subschemas,
    resolve_pointer,
    walk_schema,
)

SCHEMA = {
    "properties": {"default": {"items": [{"type": "string"}]}, "a/b~": True},
    "default": {"properties": {"data": {}}},
    "anyOf": [{"not": {}}],
    "additionalProperties": False,
    "oneOf": "malformed",
}


def test_iter_subschemas_skips_data_and_malformed_containers():
    assert [(keyword, key) for keyword, key, _ in iter_subschemas(SCHEMA)] == [
        ("properties", "default"),
        ("properties", "a/b~"),
        ("anyOf", 0),
        ("additionalProperties", None),
    ]
    assert list(iter_subschemas(SCHEMA, COMPOSITION_KEYWORDS)) == [("anyOf", 0, {"not": {}})]


def test_map_subschemas_converts_each_subschema_without_mutating_its_input():
    original = deepcopy(SCHEMA)
    mapped = map_subschemas(original, lambda schema: {"title": "x"})
    assert original == SCHEMA
    assert [schema for _, _, schema in iter_subschemas(mapped)] == [{"title": "x"}] * 4
    assert mapped["default"] == SCHEMA["default"]


def test_walk_schema_visits_every_object_schema():
    assert len(walk_schema(SCHEMA)) == 5


def test_walk_schema_terminates_on_a_cycle():
    schema = {"type": "array"}
    schema["items"] = {"anyOf": [schema]}
    assert len(walk_schema(schema)) == 2


def test_resolve_pointer_decodes_escapes_and_indexes():
    assert resolve_pointer(SCHEMA, "#") is SCHEMA
    assert resolve_pointer(SCHEMA, "#/properties/a~1b%7E0") is True
    assert resolve_pointer(SCHEMA, "#/anyOf/0") == {"not": {}}


@pytest.mark.parametrize("reference", ["other.json#/a", "#anchor", "#/anyOf/1", "#/anyOf/x", "#/missing"])
def test_resolve_pointer_names_an_unresolvable_reference(reference):
    with pytest.raises(LookupError, match=reference):
        resolve_pointer(SCHEMA, reference)
