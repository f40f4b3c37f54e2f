"""Normalization of imported JSON Schemas: conversion to the exact form, and repair of quoted constraints.

The exact form guides coercion and publishing. It may accept more than the original, which is the one that is
enforced. It is stricter in one way: an object with `properties` and no `additionalProperties` is closed, so
that a misspelt name is reported.
"""

import math
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import product
from typing import Any

from toolcrib.schema.exact import INFERRED_TYPE, JSON_TYPES, Schema
from toolcrib.schema.exact_json import NUMBER_LITERAL
from toolcrib.schema.traversal import COMPOSITION_KEYWORDS, resolve_pointer

_ANNOTATION_TYPES = {"description": str, "default": object, "examples": list}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_CONSTRAINTS_BY_TYPE = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "array": ("minItems", "maxItems", "uniqueItems"),
    "object": ("minProperties", "maxProperties"),
}
_TYPE_NAMES = frozenset(JSON_TYPES.values())
_APPLICATORS = frozenset({"$ref", *COMPOSITION_KEYWORDS})
_MAX_ALTERNATIVES = 256
# Expansion stops past this cost. A `$ref` or an `allOf` costs 1, and a union costs _UNION_COST.
_MAX_COST = 50
_UNION_COST = 10

_COUNT_KEYWORDS = frozenset(
    f"{bound}{unit}" for bound in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")
)
_EXCLUSIVE_BOUNDS = frozenset({"exclusiveMinimum", "exclusiveMaximum"})
_NUMERIC_KEYWORDS = _COUNT_KEYWORDS | set(_BOUNDS)
_BOOLEAN_KEYWORDS = _EXCLUSIVE_BOUNDS | {"uniqueItems", "nullable", "additionalProperties"}
_KEYWORD_TYPES = {"enum": list, "pattern": str, "uniqueItems": bool}
_INFINITY = re.compile(r"([+-]?)\.?inf(inity)?", re.IGNORECASE)


def normalize_schema(schema: Any, root: Any = None) -> Schema:
    """Return the exact form of `schema`. Raises LookupError for a reference that is not in `root`."""
    return _Normalizer(schema if root is None else root).normalize_node(schema)


class _Normalizer:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._schemas: dict[frozenset[int], Schema] = {}
        self._pending: list[tuple[Schema, list[Any]]] = []

    def normalize_node(self, node: Any) -> Schema:
        schema = self._defer_intersection([node])
        # A work list, since a large API's models refer to each other deeper than Python can recurse.
        while self._pending:
            self._fill_schema(*self._pending.pop())
        return schema

    def _defer_intersection(self, nodes: list[Any]) -> Schema:
        """Return the schema, filled in later, of values that satisfy all `nodes`. Reusing it forms cycles."""
        key = frozenset(map(id, nodes))
        if key not in self._schemas:
            self._schemas[key] = {}
            self._pending.append((self._schemas[key], nodes))
        return self._schemas[key]

    def _fill_schema(self, schema: Schema, nodes: list[Any]) -> None:
        alternatives = self._expand_alternatives(nodes, 0)
        branches = [branch for parts in alternatives for branch in self._build_branches(parts)]
        if len(branches) == 1:
            schema |= branches[0]
        elif branches and all(branches):
            schema["anyOf"] = branches
        # An annotation describes the union only if it applies to every alternative.
        shared_parts = alternatives[0]
        for parts in alternatives[1:]:
            shared_parts = [shared for shared in shared_parts if any(shared is part for part in parts)]
        for keyword, expected_type in _ANNOTATION_TYPES.items():
            value = next((part[keyword] for part in shared_parts if part.get(keyword) is not None), None)
            if value is not None and isinstance(value, expected_type):
                schema[keyword] = value

    def _expand_alternatives(self, nodes: list[Any], cost: int) -> list[list[Schema]]:
        """Return the disjunctive normal form of `nodes`: an alternative lists schemas that all apply."""
        alternatives: list[list[Schema]] = [[]]
        for node in nodes:
            if not isinstance(node, dict) or cost > _MAX_COST:
                continue
            if _APPLICATORS.isdisjoint(node):
                alternatives = [[*parts, node] for parts in alternatives]
                continue
            conjuncts = list(node.get("allOf", ()))
            if isinstance(node.get("$ref"), str):
                conjuncts.insert(0, resolve_pointer(self._root, node["$ref"]))
            factors = [[[node]], self._expand_alternatives(conjuncts, cost + 1)]
            for keyword in ("anyOf", "oneOf"):
                factors.append([])
                for member in node.get(keyword, ()):
                    factors[-1] += self._expand_alternatives([member], cost + _UNION_COST)
            for factor in filter(None, factors):
                if len(alternatives) * len(factor) > _MAX_ALTERNATIVES:
                    factor = [[{"additionalProperties": True}]]  # The skipped schemas may allow any property.
                alternatives = [[*left, *right] for left, right in product(alternatives, factor)]
        return alternatives

    def _build_branches(self, parts: list[Schema]) -> Iterator[Schema]:
        values = _intersect_enums(parts)
        kinds = _intersect_types(parts, values)
        if kinds is None:
            yield {}
            return
        for kind in kinds:
            branch: Schema = {"type": kind}
            # Of two bounds either is enough, since a value must satisfy both.
            for part in parts:
                for keyword in _CONSTRAINTS_BY_TYPE.get(kind, ()):
                    if part.get(keyword) is not None:
                        branch[keyword] = part[keyword]
            if values is None and not any("type" in part for part in parts):
                branch[INFERRED_TYPE] = True
            for keyword in _EXCLUSIVE_BOUNDS:
                if isinstance(branch.get(keyword), bool):
                    del branch[keyword]
            if values is not None and kind not in ("null", "object", "array"):
                allowed_kinds = ("integer", "number") if kind == "number" else (kind,)
                branch["enum"] = [value for value in values if JSON_TYPES[type(value)] in allowed_kinds]
                if not branch["enum"]:
                    continue
            if kind == "object":
                branch |= self._build_object_keywords(parts)
            elif kind == "array" and not any("prefixItems" in part for part in parts):
                branch["items"] = self._defer_intersection(
                    [part["items"] for part in parts if "items" in part]
                )
            yield branch

    def _build_object_keywords(self, parts: list[Schema]) -> Schema:
        declarations: dict[str, list[Any]] = {}
        required: dict[str, None] = {}
        for part in parts:
            for name, node in (part.get("properties") or {}).items():
                declarations.setdefault(name, []).append(node)
            if isinstance(part.get("required"), list):
                required |= dict.fromkeys(part["required"])
        additional = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        keywords: Schema = {}
        if any(part.keys() & {"patternProperties", "if", "dependentSchemas"} for part in parts):
            keywords["additionalProperties"] = self._defer_intersection([])
        elif any(node is False for node in additional) or (declarations and not additional):
            keywords["additionalProperties"] = False
        else:
            keywords["additionalProperties"] = self._defer_intersection(additional)
        if declarations or required or keywords["additionalProperties"] is False:
            keywords["properties"] = {
                name: self._defer_intersection(declarations.get(name, [])) for name in declarations | required
            }
            keywords["required"] = list(required)
        return keywords


def _intersect_enums(parts: list[Schema]) -> list[Any] | None:
    """Return the values that every `enum` and `const` in `parts` allows, or None if there is neither."""
    enums = []
    for part in parts:
        if "const" in part:
            enums.append([part["const"]])
        elif "enum" in part:
            enums.append(part["enum"])
    if not enums:
        return None
    return [value for value in enums[0] if all(value in other for other in enums)]


def _intersect_types(parts: list[Schema], values: list[Any] | None) -> list[str] | None:
    """Return the types that all `parts` allow, or None for any type."""
    kinds: list[str] | None = None
    for part in parts:
        declared = [part["type"]] if isinstance(part.get("type"), str) else part.get("type")
        if not declared or not _TYPE_NAMES.issuperset(declared):
            continue
        if kinds is None:
            kinds = declared
            continue
        common = [kind for kind in kinds if kind in declared or (kind == "integer" and "number" in declared)]
        if not common and "number" in kinds and "integer" in declared:
            common = ["integer"]
        kinds = common
    if kinds is not None:
        return kinds
    if values is not None:
        return list(dict.fromkeys(JSON_TYPES[type(value)] for value in values))
    if any("properties" in part for part in parts):
        return ["object"]
    if any("items" in part for part in parts):
        return ["array"]
    return None


class ConstraintError(ValueError):
    """A constraint cannot be enforced as written. Ignoring it would let forbidden values through."""


def normalize_constraints(node: Schema) -> Schema:
    """Return `node` with quoted numbers and booleans converted. Raises ConstraintError."""
    normalized = dict(node)
    for keyword, value in node.items():
        if value is None:
            continue
        if keyword in _BOOLEAN_KEYWORDS and (flag := parse_flag(value)) is not None:
            normalized[keyword] = flag
        elif keyword in _NUMERIC_KEYWORDS:
            normalized[keyword] = _parse_bound(keyword, value)
            if normalized[keyword] is None:
                del normalized[keyword]
        elif keyword in _KEYWORD_TYPES and not isinstance(value, _KEYWORD_TYPES[keyword]):
            raise _build_error(keyword, value, f"is not a {_KEYWORD_TYPES[keyword].__name__}")
    return normalized


def parse_flag(value: Any) -> bool | None:
    """Return a boolean, quoted or not; None for any other value."""
    if isinstance(value, str):
        return {"true": True, "false": False}.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def _parse_bound(keyword: str, value: Any) -> int | float | None:
    """Return None for a bound that excludes nothing."""
    text = str(value).strip()
    if infinity := _INFINITY.fullmatch(text):
        number = -math.inf if infinity[1] == "-" else math.inf
    elif NUMBER_LITERAL.fullmatch(text):
        number = float(text)
    else:
        # "1,000" is a thousand in one locale and one in another.
        raise _build_error(keyword, value, "is not a plain number such as 1000")
    if math.isinf(number):
        if ("max" in keyword.lower()) != (number > 0):
            raise _build_error(keyword, value, "allows no value")
        return None
    if keyword == "multipleOf" and number <= 0:
        return None
    decimal = Decimal(text)
    is_integer = decimal == decimal.to_integral_value()
    if keyword in _COUNT_KEYWORDS and (number < 0 or not is_integer):
        raise _build_error(keyword, value, "is not a whole number of 0 or more")
    if isinstance(value, float) and keyword not in _COUNT_KEYWORDS:
        return value
    if is_integer and (keyword in _COUNT_KEYWORDS or "." not in text):
        return int(decimal)
    return number


def _build_error(keyword: str, value: Any, cause: str) -> ConstraintError:
    return ConstraintError(f"the constraint {keyword}: {value!r:.60} {cause}")
