"""Finds the differences between two JSON Schemas. `toolcrib.release.diff` assigns their levels.

Each schema is split into variants, one for each type and union member, which are compared keyword by keyword.
That form is separate from the one used for argument coercion, which over-approximates a schema and would hide
changes. Any difference that cannot be classified is reported as `unknown-change`.
"""

import json
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from toolcrib.release.description_parser import parse_description
from toolcrib.schema.exact import JSON_TYPES, Schema
from toolcrib.schema.traversal import COMPOSITION_KEYWORDS, is_local_reference, resolve_pointer

_MAX_REFERENCE_DEPTH = 100
_MAX_UNION_DEPTH = 20
_MAX_VARIANTS = 5000
_MAX_COMPARISONS = 200_000
_MAX_DIFFERENCES = 5000
_EXCERPT_LENGTH = 160
_EXCERPT_CONTEXT_LENGTH = 40

_DOCUMENTATION_KEYWORDS = ("description", "title", "examples", "example", "deprecated")
_ANNOTATION_KEYWORDS = {*_DOCUMENTATION_KEYWORDS, "default"}
_NON_VALIDATING_KEYWORDS = _ANNOTATION_KEYWORDS | {"$defs", "definitions", "$schema", "$comment"}
_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format"}
_KEYWORDS_BY_JSON_TYPE: dict[str, set[str]] = {
    "null": set(),
    "boolean": set(),
    "integer": _NUMBER_KEYWORDS,
    "number": _NUMBER_KEYWORDS,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems"},
    "object": {"properties", "required", "additionalProperties", "minProperties", "maxProperties"},
}
_TYPE_SPECIFIC_KEYWORDS = set().union(*_KEYWORDS_BY_JSON_TYPE.values())
# "decimal" is not a JSON type: `parse_description` assigns it to a decimal that is published as a string.
_KEYWORDS_BY_TYPE = _KEYWORDS_BY_JSON_TYPE | {"decimal": _NUMBER_KEYWORDS | {"decimalPlaces", "maxDigits"}}

_ANNOTATION_RULES = {"description-changed", "default-changed"}
_NARROWING_RULES = {"type-removed", "enum-narrowed", "bound-tightened", "pattern-added", "field-required"}


class Difference(NamedTuple):
    """One difference between two schemas, or between two entries of a contract."""

    rule: str
    path: str = ""
    detail: str = ""
    keyword: str = ""
    """`pattern` or `format`, for the rules that cover both keywords."""
    orphans_claims: bool = False
    """Whether stored claims of a write may no longer match a retry."""


def compare_schemas(old: Any, new: Any) -> list[Difference]:
    """Compare two root schemas of any draft. A malformed or oversized one gives one `unknown-change`.

    The rule ids have no `input-` or `output-` prefix.
    """
    if is_same_json(old, new):
        return []
    try:
        return _Comparator(_Document(old), _Document(new)).compare_nodes(old, new)
    except _UnsupportedSchemaError as error:
        detail = str(error)
    except RecursionError:
        detail = "the schema is nested too deeply to compare"
    except TypeError, AttributeError, LookupError, ValueError, ZeroDivisionError:
        detail = "a keyword has a value that JSON Schema does not allow"
    return [Difference("unknown-change", "", detail)]


def is_same_json(first: Any, second: Any) -> bool:
    """Return whether two values are equal as JSON. Unlike `==`, this distinguishes 1 from true."""
    return _encode_json(first) == _encode_json(second)


def classify_change(old: Any, new: Any) -> str:
    """Return "added", "removed" or "changed" for two different values, where None means absent."""
    if old is None:
        return "added"
    return "removed" if new is None else "changed"


def format_change(old: Any, new: Any) -> str:
    """Return "was OLD, now NEW", with long values truncated around their first difference."""
    texts = ["none" if value is None else _encode_json(value) for value in (old, new)]
    common_length = 0
    for old_character, new_character in zip(*texts, strict=False):
        if old_character != new_character:
            break
        common_length += 1
    start = max(common_length - _EXCERPT_CONTEXT_LENGTH, 0)
    end = start + _EXCERPT_LENGTH
    prefix = "..." if start else ""
    old_text, new_text = (prefix + text[start:end] + ("..." if len(text) > end else "") for text in texts)
    return f"was {old_text}, now {new_text}"


def _encode_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=str)


# Normalization


class _UnsupportedSchemaError(Exception):
    """The schema is malformed, or exceeds a limit."""


class _Variant(NamedTuple):
    """One alternative of a schema. It has no keyword that applies only to another type."""

    type: str
    schema: Schema


class _Document:
    """Normalizes the subschemas of one root schema."""

    def __init__(self, root: Any) -> None:
        self._root = root

    def resolve_node(self, node: Any) -> Schema:
        """Follow references and single-member compositions. Outer annotations override inner ones."""
        annotations: Schema = {}
        for _ in range(_MAX_REFERENCE_DEPTH):
            if isinstance(node, bool):
                return annotations if node else {"enum": []}
            if not isinstance(node, dict):
                raise _UnsupportedSchemaError("a schema is not an object")
            constraints = _omit_keywords(node, _NON_VALIDATING_KEYWORDS)
            annotations = _get_annotations(node) | annotations
            only_keyword = next(iter(constraints)) if len(constraints) == 1 else ""
            if only_keyword == "$ref":
                node = self._resolve_reference(constraints["$ref"])
            elif only_keyword in COMPOSITION_KEYWORDS and len(constraints[only_keyword]) == 1:
                node = constraints[only_keyword][0]
            else:
                return _move_applicators_to_all_of(constraints) | annotations
        raise _UnsupportedSchemaError("the references form a cycle")

    def list_variants(self, schema: Schema, depth: int = 0) -> list[_Variant]:
        """Return the variants of a resolved schema, without its own annotations."""
        members = schema.get("anyOf", schema.get("oneOf"))
        if members is None:
            return _split_by_type(_omit_keywords(schema, _ANNOTATION_KEYWORDS))
        variants: list[_Variant] = []
        for member in map(self.resolve_node, members):
            if depth > _MAX_UNION_DEPTH or len(variants) > _MAX_VARIANTS:
                raise _UnsupportedSchemaError("a union is too large")
            for variant in self.list_variants(member, depth + 1):
                variants.append(_Variant(variant.type, variant.schema | _get_annotations(member)))
        return _merge_enum_variants(variants)

    def has_disjoint_members(self, schema: Schema) -> bool:
        """Return whether no value matches two members of a `oneOf`, which then is equivalent to `anyOf`."""
        members = [self.resolve_node(member) for member in schema.get("anyOf") or schema.get("oneOf") or ()]
        if not all(map(self.has_disjoint_members, members)):
            return False
        if "oneOf" not in schema:
            return True
        schemas_by_type: dict[str, list[Schema]] = {}
        for member in members:
            for variant in self.list_variants(member):
                type_name = "number" if variant.type == "integer" else variant.type
                schemas_by_type.setdefault(type_name, []).append(variant.schema)
        return all(len(group) == 1 or self._has_discriminator(group) for group in schemas_by_type.values())

    def get_discriminator_values(self, schema: Schema) -> dict[str, set[str]]:
        """Return the allowed values of each required enum property. The schema's own are under ""."""
        candidates = {
            name: self.resolve_node(schema.get("properties", {}).get(name, {}))
            for name in schema.get("required", ())
        }
        candidates[""] = schema
        return {name: _get_enum_values(node) for name, node in candidates.items() if _is_enum(node)}

    def encode_with_references(self, value: Any) -> str:
        """Return the JSON of `value` and of everything that it references, directly or transitively.

        This visits every nested value, not only subschemas, because an unknown keyword may contain a `$ref`.
        """
        reachable = [value]
        pending = [value]
        visited_references = set()
        while pending:
            node = pending.pop()
            if isinstance(node, list):
                pending += node
            elif isinstance(node, dict):
                pending += node.values()
                reference = node.get("$ref")
                if isinstance(reference, str) and reference not in visited_references:
                    visited_references.add(reference)
                    target = self._resolve_reference(reference)
                    reachable.append(target)
                    pending.append(target)
        return _encode_json(reachable)

    def _has_discriminator(self, schemas: list[Schema]) -> bool:
        discriminators = [self.get_discriminator_values(schema) for schema in schemas]
        for name in set(discriminators[0]).intersection(*discriminators):
            values = [value for values_by_name in discriminators for value in values_by_name[name]]
            if len(values) == len(set(values)):
                return True
        return False

    def _resolve_reference(self, reference: Any) -> Any:
        if not is_local_reference(reference):
            return {"x-outside-reference": reference}  # It is never fetched, so only its URI is compared.
        try:
            return resolve_pointer(self._root, reference)
        except LookupError as error:
            raise _UnsupportedSchemaError(str(error)) from None


def _omit_keywords(schema: Schema, keywords: set[str]) -> Schema:
    return {keyword: value for keyword, value in schema.items() if keyword not in keywords}


def _get_annotations(schema: Schema) -> Schema:
    return {keyword: schema[keyword] for keyword in _ANNOTATION_KEYWORDS & schema.keys()}


def _is_enum(schema: Schema) -> bool:
    return "enum" in schema or "const" in schema


def _get_enum_values(schema: Schema) -> set[str]:
    """Return the JSON of each value that both `enum` and `const` allow."""
    if "const" not in schema:
        return set(map(_encode_json, schema["enum"]))
    constant = schema["const"]
    return {_encode_json(constant)}.intersection(map(_encode_json, schema.get("enum", [constant])))


def _move_applicators_to_all_of(schema: Schema) -> Schema:
    """Make a `$ref`, `anyOf` or `oneOf` that has sibling keywords a member of `allOf`."""
    applicators = [keyword for keyword in ("$ref", "anyOf", "oneOf") if keyword in schema]
    if not applicators or len(schema) == 1:
        return schema
    members = [*schema.get("allOf", ()), *({keyword: schema[keyword]} for keyword in applicators)]
    return _omit_keywords(schema, set(applicators)) | {"allOf": members}


def _list_types(schema: Schema) -> list[str]:
    declared = schema.get("type", _KEYWORDS_BY_JSON_TYPE)
    type_names = dict.fromkeys([declared] if isinstance(declared, str) else declared)
    if schema.get("nullable") is True:
        type_names["null"] = None
    if "number" in type_names:
        type_names.pop("integer", None)
    if unknown_types := type_names.keys() - _KEYWORDS_BY_TYPE.keys():
        raise _UnsupportedSchemaError(f"{min(unknown_types)} is not a type")
    return list(type_names)


def _split_by_type(schema: Schema) -> list[_Variant]:
    type_names = _list_types(schema)
    enum_values = list(map(json.loads, _get_enum_values(schema))) if _is_enum(schema) else None
    variants = []
    for type_name in type_names:
        inapplicable_keywords = _TYPE_SPECIFIC_KEYWORDS - _KEYWORDS_BY_TYPE[type_name]
        constraints = _omit_keywords(schema, inapplicable_keywords | {"type", "nullable", "const"})
        if enum_values is not None:
            values = [value for value in enum_values if _is_instance(value, type_name)]
            if not values:
                continue
            constraints["enum"] = values
            if type_name == "null" or (type_name == "boolean" and len(values) == 2):
                del constraints["enum"]  # It lists every value of the type.
            elif type_name == "number" and all(type(value) is int for value in values):
                type_name = "integer"
        variants.append(_Variant(type_name, constraints))
    return variants


def _is_instance(value: Any, type_name: str) -> bool:
    actual_type = JSON_TYPES[type(value)]
    return actual_type == type_name or (actual_type, type_name) == ("integer", "number")


def _merge_enum_variants(variants: list[_Variant]) -> list[_Variant]:
    """Merge the variants that have only an `enum` into one for each type."""
    values_by_type: dict[str, list[Any]] = {}
    other_variants = []
    for variant in variants:
        if variant.schema.keys() == {"enum"}:
            values_by_type.setdefault(variant.type, []).extend(variant.schema["enum"])
        else:
            other_variants.append(variant)
    merged = [_Variant(type_name, {"enum": values}) for type_name, values in values_by_type.items()]
    return merged + other_variants


# Comparison


class _Comparator:
    """Compares the subschemas of two documents, with memoization and cycle detection."""

    def __init__(self, old: _Document, new: _Document) -> None:
        self._old = old
        self._new = new
        self._comparison_count = 0
        self._cycle_count = 0
        self._active_pairs: set[tuple[int, int]] = set()
        # Each entry keeps its two nodes alive, so that their ids cannot be reused.
        self._cache: dict[tuple[int, int], tuple[list[Difference], Any, Any]] = {}

    def compare_nodes(self, old: Any, new: Any, path: str = "") -> list[Difference]:
        pair = (id(old), id(new))
        if pair in self._active_pairs:  # A recursive type: the outer comparison reports its differences.
            self._cycle_count += 1
            return []
        if pair in self._cache:
            differences = self._cache[pair][0]
        else:
            initial_cycle_count = self._cycle_count
            self._active_pairs.add(pair)
            resolved_pair = self._old.resolve_node(old), self._new.resolve_node(new)
            differences = list(dict.fromkeys(self._compare_resolved_nodes(*resolved_pair)))
            self._active_pairs.remove(pair)
            if self._cycle_count == initial_cycle_count:  # Otherwise the result depends on the outer pairs.
                self._cache[pair] = (differences, old, new)
        self._comparison_count += 1
        if self._comparison_count > _MAX_COMPARISONS or len(differences) > _MAX_DIFFERENCES:
            raise _UnsupportedSchemaError("the schema is too large to compare")
        return [difference._replace(path=path + difference.path) for difference in differences]

    def _compare_resolved_nodes(self, old: Schema, new: Schema) -> Iterator[Difference]:
        yield from _compare_annotations(old, new)
        differences = list(self._compare_unions(self._old.list_variants(old), self._new.list_variants(new)))
        yield from differences
        if self._old.has_disjoint_members(old) and self._new.has_disjoint_members(new):
            return
        # If members of a oneOf overlap, widening one can reject a value, and narrowing one can accept it.
        if len(old.get("oneOf", ())) != len(new.get("oneOf", ())) or _affects_validation(differences):
            yield Difference("unknown-change", "", "the members of a oneOf may overlap")

    def _compare_unions(self, old: list[_Variant], new: list[_Variant]) -> Iterator[Difference]:
        removed_types = []
        matched_indexes = set()
        for variant in old:
            indexes = [index for index, other in enumerate(new) if _have_comparable_types(variant, other)]
            is_ambiguous = len(indexes) > 1 or sum(other.type == variant.type for other in old) > 1
            if is_ambiguous:
                indexes = [index for index in indexes if self._match_discriminators(variant, new[index])]
            if not indexes:
                removed_types.append(variant.type)
                continue
            candidates = {index: list(self._compare_variants(variant, new[index])) for index in indexes}
            best_index = min(candidates, key=lambda index: _get_match_cost(candidates[index]))
            matched_indexes.add(best_index)
            yield from candidates[best_index]

        added_types = [variant.type for index, variant in enumerate(new) if index not in matched_indexes]
        if removed_types and added_types and set(removed_types).isdisjoint(added_types):
            detail = f"was {' or '.join(removed_types)}, now {' or '.join(added_types)}"
            yield Difference("type-changed", "", detail)
            return
        if removed_types:
            yield Difference("type-removed", "", ", ".join(removed_types))
        if added_types:
            yield Difference("type-added", "", ", ".join(added_types))

    def _match_discriminators(self, old: _Variant, new: _Variant) -> bool:
        old_values = self._old.get_discriminator_values(old.schema)
        new_values = self._new.get_discriminator_values(new.schema)
        return all(old_values[name] & new_values[name] for name in old_values.keys() & new_values.keys())

    def _compare_variants(self, old_variant: _Variant, new_variant: _Variant) -> Iterator[Difference]:
        old, new = old_variant.schema, new_variant.schema
        type_name = old_variant.type
        if type_name != new_variant.type:
            rule = "type-added" if type_name == "integer" else "type-removed"
            yield Difference(rule, "", f"was {type_name}, now {new_variant.type}")
            type_name = "number"
        yield from _compare_annotations(old, new)
        yield from _compare_enums(old, new)
        yield from _compare_bounds(old, new, type_name)
        for keyword in ("pattern", "format"):
            old_value, new_value = old.get(keyword), new.get(keyword)
            if old_value != new_value:
                rule = f"pattern-{classify_change(old_value, new_value)}"
                yield Difference(rule, "", format_change(old_value, new_value), keyword)

        nested_differences = list(self._compare_subschemas(old, new, type_name))
        yield from nested_differences

        known_keywords = _KEYWORDS_BY_TYPE[type_name] | _ANNOTATION_KEYWORDS | {"enum", "allOf"}
        for keyword in sorted((old.keys() | new.keys()) - known_keywords):
            old_value, new_value = old.get(keyword), new.get(keyword)
            depends_on_siblings = keyword.startswith(("unevaluated", "patternProperties"))
            if (depends_on_siblings and _affects_validation(nested_differences)) or (
                self._old.encode_with_references(old_value) != self._new.encode_with_references(new_value)
            ):
                yield Difference("unknown-change", "", f"{keyword}: {format_change(old_value, new_value)}")

    def _compare_subschemas(self, old: Schema, new: Schema, type_name: str) -> Iterator[Difference]:
        differences: list[Difference] = []
        if type_name == "object":
            differences += self._compare_properties(old, new)
        elif type_name == "array":
            differences += self._compare_items(old, new)
        if "allOf" not in old and "allOf" not in new:
            yield from differences
            return
        differences += self._compare_all_of(old.get("allOf", []), new.get("allOf", []))
        yield from differences

        # A property that is new in one member may exist in another, and is then restricted further.
        added_paths = [difference.path for difference in differences if difference.rule == "field-added"]
        old_json = self._old.encode_with_references(old) if added_paths else ""
        for path in added_paths:
            name = path.rpartition(".")[2]
            if f"{_encode_json(name)}:" in old_json:
                yield Difference("unknown-change", path, "two members of allOf define the property")

    def _compare_properties(self, old: Schema, new: Schema) -> Iterator[Difference]:
        old_properties, new_properties = old.get("properties", {}), new.get("properties", {})
        old_required, new_required = set(old.get("required", ())), set(new.get("required", ()))
        old_additional = old.get("additionalProperties", True)
        new_additional = new.get("additionalProperties", True)
        for name in sorted({*old_properties, *new_properties, *old_required, *new_required}):
            path = f".{name}"
            if name in old_properties and name not in new_properties:
                yield Difference("field-removed", path)
                continue
            if name in old_properties:
                yield from self.compare_nodes(old_properties[name], new_properties[name], path)
            elif name in new_properties and _accepts_as_additional_property(old, name):
                yield from self.compare_nodes(old_additional, new_properties[name], path)
            elif name in new_properties and name not in new_required:
                yield Difference("field-added", path)
            if (name in old_required) != (name in new_required):
                yield Difference("field-optional" if name in old_required else "field-required", path)

        if (old_additional is False) != (new_additional is False):
            yield Difference("extra-fields-allowed" if old_additional is False else "extra-fields-refused")
        elif not (isinstance(old_additional, bool) and isinstance(new_additional, bool)):
            yield from self.compare_nodes(old_additional, new_additional, ".*")

    def _compare_items(self, old: Schema, new: Schema) -> Iterator[Difference]:
        old_prefix, old_rest = _split_items(old)
        new_prefix, new_rest = _split_items(new)
        for index in range(max(len(old_prefix), len(new_prefix))):
            old_item = old_prefix[index] if index < len(old_prefix) else old_rest
            new_item = new_prefix[index] if index < len(new_prefix) else new_rest
            yield from self.compare_nodes(old_item, new_item, f"[{index}]")
        if old_rest is not True or new_rest is not True:
            yield from self.compare_nodes(old_rest, new_rest, "[]")

    def _compare_all_of(self, old: list[Any], new: list[Any]) -> Iterator[Difference]:
        """Compare members pairwise, unchanged ones first. If each is widened, so is their intersection."""
        if len(old) != len(new):
            yield Difference("unknown-change", "", f"allOf: {format_change(len(old), len(new))} members")
            return
        old_members = sorted(old, key=lambda member: (member not in new, _encode_json(member)))
        new_members = sorted(new, key=lambda member: (member not in old, _encode_json(member)))
        for old_member, new_member in zip(old_members, new_members, strict=True):
            yield from self.compare_nodes(old_member, new_member)


def _affects_validation(differences: list[Difference]) -> bool:
    return any(difference.rule not in _ANNOTATION_RULES for difference in differences)


def _have_comparable_types(first: _Variant, second: _Variant) -> bool:
    return first.type == second.type or {first.type, second.type} == {"integer", "number"}


def _get_match_cost(differences: list[Difference]) -> tuple[int, int]:
    narrowing_count = sum(difference.rule in _NARROWING_RULES for difference in differences)
    return narrowing_count, len(differences)


def _accepts_as_additional_property(schema: Schema, name: str) -> bool:
    """Return whether `schema` expects the undeclared property `name`, rather than merely tolerating it."""
    additional = schema.get("additionalProperties", True)
    if additional is True:
        return name in schema.get("required", ()) or "properties" not in schema
    return additional is not False


def _split_items(schema: Schema) -> tuple[list[Any], Any]:
    """Return the schemas of an array's leading items, and the schema of its remaining items."""
    items = schema.get("items", True)
    if isinstance(items, list):
        return items, True
    return schema.get("prefixItems", []), items


def _compare_annotations(old: Schema, new: Schema) -> Iterator[Difference]:
    for keyword in (*_DOCUMENTATION_KEYWORDS, "default"):
        old_value, new_value = old.get(keyword), new.get(keyword)
        if is_same_json(old_value, new_value):
            continue
        are_strings = isinstance(old_value, str | None) and isinstance(new_value, str | None)
        if keyword == "description" and are_strings:
            yield from _compare_descriptions(old, new)
        else:
            rule = "default-changed" if keyword == "default" else "description-changed"
            yield Difference(rule, "", format_change(old_value, new_value))


def _compare_descriptions(old: Schema, new: Schema) -> Iterator[Difference]:
    """Compare the constraints that two descriptions state, and then their remaining text."""
    old_parsed, new_parsed = parse_description(old), parse_description(new)
    differences = []
    if old_parsed.has_constraints or new_parsed.has_constraints:
        differences = compare_schemas(old_parsed.schema, new_parsed.schema)
    yield from differences
    if old_parsed.prose != new_parsed.prose or not differences:
        detail = format_change(old.get("description"), new.get("description"))
        yield Difference("description-changed", "", detail)


def _compare_enums(old: Schema, new: Schema) -> Iterator[Difference]:
    if "enum" in old and "enum" in new:
        old_values, new_values = _get_enum_values(old), _get_enum_values(new)
        if added_values := new_values - old_values:
            yield Difference("enum-widened", "", f"adds {', '.join(sorted(added_values))}")
        if removed_values := old_values - new_values:
            yield Difference("enum-narrowed", "", f"drops {', '.join(sorted(removed_values))}")
    elif "enum" in old or "enum" in new:
        rule = "enum-widened" if "enum" in old else "enum-narrowed"
        yield Difference(rule, "", format_change(old.get("enum"), new.get("enum")))


def _compare_bounds(old: Schema, new: Schema, type_name: str) -> Iterator[Difference]:
    old_bounds, new_bounds = _normalize_bounds(old, type_name), _normalize_bounds(new, type_name)
    for keyword, old_bound in old_bounds.items():
        if new_bounds[keyword] == old_bound:
            continue
        keywords = (keyword, f"exclusive{keyword.title()}")
        old_values = {name: old[name] for name in keywords if name in old}
        new_values = {name: new[name] for name in keywords if name in new}
        rule = "bound-tightened" if new_bounds[keyword] > old_bound else "bound-relaxed"
        yield Difference(rule, "", format_change(old_values or None, new_values or None))

    old_divisor, new_divisor = old.get("multipleOf"), new.get("multipleOf")
    if old_divisor == new_divisor:
        return
    ratio = None
    if old_divisor and new_divisor:
        ratio = Fraction(str(old_divisor)) / Fraction(str(new_divisor))
    detail = f"multipleOf: {format_change(old_divisor, new_divisor)}"
    if new_divisor is not None and not (ratio and ratio.denominator == 1):
        yield Difference("bound-tightened", "", detail)
    if old_divisor is not None and not (ratio and ratio.numerator == 1):
        yield Difference("bound-relaxed", "", detail)


def _normalize_bounds(schema: Schema, type_name: str) -> dict[str, Any]:
    """Return each bound by keyword, as a sort key that is greater for a stricter bound."""
    bounds: dict[str, Any] = {"uniqueItems": bool(schema.get("uniqueItems"))}
    for suffix in ("Length", "Items", "Properties"):
        bounds[f"min{suffix}"] = schema.get(f"min{suffix}", 0)
        bounds[f"max{suffix}"] = -schema.get(f"max{suffix}", math.inf)
    if type_name == "decimal":
        for keyword in ("decimalPlaces", "maxDigits"):
            bounds[keyword] = -schema.get(keyword, math.inf)
    # Arithmetic on a Decimal would round it to the precision of the context.
    schema = {key: Fraction(value) if isinstance(value, Decimal) else value for key, value in schema.items()}
    for keyword, sign in (("minimum", 1), ("maximum", -1)):
        exclusive = schema.get(f"exclusive{keyword.title()}")
        limits = []
        if keyword in schema:
            limits.append((sign * schema[keyword], exclusive is True))
        if not isinstance(exclusive, bool | None):  # Since draft 6 it is a number, not a flag.
            limits.append((sign * exclusive, True))
        if type_name == "integer":
            limits = [(_get_lowest_integer(*limit), False) for limit in limits]
        bounds[keyword] = max(limits, default=(-math.inf, False))
    return bounds


def _get_lowest_integer(lower_bound: float, is_exclusive: bool) -> int:
    return math.floor(lower_bound) + 1 if is_exclusive else math.ceil(lower_bound)
