"""Validating values against an imported JSON Schema. It loads jsonschema-rs, so import it on first use.

Only the library's `is_valid` is used. Its error reports are exponential in the depth of a recursive `oneOf`,
and hold an error for every invalid item, so violations are located here by validating subschemas.
"""

import json
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from itertools import islice
from typing import Any

import jsonschema_rs

from toolcrib.schema.canonical import canonicalize
from toolcrib.schema.exact import Schema, find_member_schema
from toolcrib.schema.exact_json import map_floats, to_exact_number
from toolcrib.schema.patterns import PatternError, is_linear, search_pattern, share_timeout
from toolcrib.schema.problems import Path, Problem
from toolcrib.schema.traversal import SUBSCHEMA_KEYWORDS, iter_subschemas, resolve_pointer

_BASE_URI = "urn:toolcrib:schema"
_BACKTRACKING_PATTERN = "backtrackingPattern"
"""Replaces `pattern` where the linear-time engine cannot compile it."""
_INVALID_RULE = "invalidRule"
"""Replaces a rule that cannot be evaluated, so that only the values which reach it are refused."""

_ASSERTED_FORMATS = ("date", "uuid", "ipv4", "ipv6")
_VALUE_KEYWORDS = (
    *("type", "enum", "uniqueItems", "dependentRequired"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "minItems", "maxItems", "minContains", "maxContains"),
    *("minProperties", "maxProperties"),
)
# Definitions are converted only if they are referenced, and `_upgrade_keywords` replaces additionalItems.
_APPLICATOR_KEYWORDS = SUBSCHEMA_KEYWORDS - {"$defs", "definitions", "additionalItems"}
_LEGACY_DRAFTS = ("draft-04", "draft-06", "draft-07")
_FORMAT_KEYWORDS = ("pattern", "format", _BACKTRACKING_PATTERN)
# Keywords that have no meaning apart from the ones beside them, and those that they depend on.
_KEYWORD_SIBLINGS = {"if": ("then", "else"), "contains": ("minContains", "maxContains")}
_MEMBER_KEYWORDS = ("properties", "patternProperties", "additionalProperties", "prefixItems", "items")
_UNEVALUATED_KEYWORDS = ("unevaluatedProperties", "unevaluatedItems")

type _Violation = tuple[Path, str]

# A keyword can only fail, which `not` or `oneOf` could turn into success. So errors are also recorded here.
_keyword_errors: ContextVar[list[UncheckedValueError]] = ContextVar("toolcrib_keyword_errors")


class UncheckedValueError(ValueError):
    """The value could be neither accepted nor refused. `instance` is the part that caused it, if known."""

    def __init__(self, reason: object, instance: Any = None) -> None:
        super().__init__(f"could not be validated: {reason}")
        self.instance = instance


class _UpgradedSchema:
    """A schema of any draft as JSON Schema 2020-12, with assertions only.

    jsonschema-rs refuses a whole schema for one malformed annotation, and published schemas have many.
    `property_names` lists every key in the instance, and is needed only if `depends_on_instance` is true.
    """

    def __init__(self, schema: Schema, property_names: Collection[str] = ()) -> None:
        self.definitions: dict[str, Any] = {}
        self.depends_on_instance = False
        self._document = schema
        self._property_names = property_names
        self._ignores_ref_siblings = any(draft in str(schema.get("$schema")) for draft in _LEGACY_DRAFTS)
        self._names: dict[int, str] = {}
        self._pending: list[Any] = []
        self.root: Schema = {"$ref": self._add_definition(schema)}
        # A work list, since a large API's models refer to each other deeper than Python can recurse.
        while self._pending:
            node = self._pending.pop()
            self.definitions[self._names[id(node)]] = self._convert_schema(node)

    def resolve_reference(self, reference: str) -> Any:
        return self.definitions[reference.rpartition("/")[2]]

    def _add_definition(self, node: Any) -> str:
        if id(node) not in self._names:
            self._names[id(node)] = str(len(self._names))
            self._pending.append(node)
        return f"{_BASE_URI}#/$defs/{self._names[id(node)]}"

    def _convert_reference(self, reference: str) -> str:
        try:
            return self._add_definition(resolve_pointer(self._document, reference))
        except LookupError as error:
            name = f"invalid{len(self.definitions)}"
            self.definitions[name] = {_INVALID_RULE: f"the reference {error}"}
            return f"{_BASE_URI}#/$defs/{name}"

    def _convert_schema(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node is not False
        if self._ignores_ref_siblings and isinstance(node.get("$ref"), str):
            return {"$ref": self._convert_reference(node["$ref"])}
        node = _upgrade_keywords(node)
        schema = _convert_assertions(node)
        for keyword, key, child in iter_subschemas(node, _APPLICATOR_KEYWORDS):
            if isinstance(key, str):
                schema.setdefault(keyword, {})[key] = self._convert_schema(child)
            elif key is not None:
                schema.setdefault(keyword, []).append(self._convert_schema(child))
            elif isinstance(child, dict | bool):
                schema[keyword] = self._convert_schema(child)
        if "patternProperties" in schema:
            schema["patternProperties"] = self._convert_key_patterns(schema["patternProperties"])
        if isinstance(node.get("$ref"), str):
            schema["$ref"] = self._convert_reference(node["$ref"])
        for keyword in ("$recursiveRef", "$dynamicRef"):
            if isinstance(reference := node.get(keyword), str):
                if reference == f"#{self._document.get('$dynamicAnchor')}":
                    reference = "#"
                schema.setdefault("allOf", []).append({"$ref": self._convert_reference(reference)})
        return schema

    def _convert_key_patterns(self, schemas: Schema) -> Schema:
        """Replace each pattern that needs backtracking with a list of the instance's keys that match it.

        A custom keyword cannot do this, because `additionalProperties` depends on which keys matched.
        """
        converted = {}
        for index, (pattern, schema) in enumerate(schemas.items()):
            if not is_linear(pattern):
                self.depends_on_instance = True
                names = [_escape_name(name) for name in self._property_names if search_pattern(pattern, name)]
                # The last alternative matches nothing, and keeps two equal lists distinct.
                pattern = "^(?:" + "|".join([*names, rf"[^\s\S]{index}"]) + ")$"
            converted[pattern] = schema
        return converted


def _escape_name(name: str) -> str:
    return "".join(rf"\x{ord(character):02x}" if character.isascii() else character for character in name)


def _upgrade_keywords(original: Schema) -> Schema:
    """Return a copy in which the keywords of earlier drafts have their 2020-12 form."""
    node = dict(original)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(exclusive) is True:
            node[exclusive] = node.pop(bound, None)
        elif node.get(exclusive) is False:
            del node[exclusive]
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if isinstance(node.get("additionalItems"), dict | bool):
            node["items"] = node["additionalItems"]
    if isinstance(node.get("dependencies"), dict):
        for name, dependency in node["dependencies"].items():
            keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
            node[keyword] = (node.get(keyword) or {}) | {name: dependency}
    return node


def _convert_assertions(node: Schema) -> Schema:
    schema = {keyword: node[keyword] for keyword in _VALUE_KEYWORDS if node.get(keyword) is not None}
    if "const" in node:
        schema["const"] = node["const"]
    if isinstance(schema.get("type"), list):
        schema["type"] = list(dict.fromkeys(map(str, schema["type"])))
    if isinstance(node.get("required"), list):
        schema["required"] = list(dict.fromkeys(map(str, node["required"])))
    if node.get("format") in _ASSERTED_FORMATS:
        schema["format"] = node["format"]
    if isinstance(pattern := node.get("pattern"), str):
        schema["pattern" if is_linear(pattern) else _BACKTRACKING_PATTERN] = pattern
    exact: Schema = map_floats(schema, to_exact_number)
    if jsonschema_rs.meta.is_valid(exact):
        return exact
    invalid = [keyword for keyword, rule in exact.items() if not jsonschema_rs.meta.is_valid({keyword: rule})]
    return {_INVALID_RULE: f"the schema's rule {', '.join(invalid)} is malformed"}


class _Keyword:
    def __init__(self, parent_schema: Schema, value: Any, schema_path: list[str | int]) -> None:
        self._value = value


class _BacktrackingPattern(_Keyword):
    def validate(self, instance: Any) -> None:
        errors = _keyword_errors.get()
        if errors or not isinstance(instance, str):
            return
        try:
            is_match = search_pattern(self._value, instance)
        except PatternError as error:
            errors.append(UncheckedValueError(error, instance))
            return
        if not is_match:
            raise ValueError("pattern")


class _InvalidRule(_Keyword):
    def validate(self, instance: Any) -> None:
        if not (errors := _keyword_errors.get()):
            errors.append(UncheckedValueError(self._value, instance))


class _UniqueItems(_Keyword):
    """The library's own check is quadratic for numbers that round to the same float."""

    def validate(self, instance: Any) -> None:
        if self._value and isinstance(instance, list):
            encode = json.JSONEncoder(sort_keys=True).encode
            if len(set(map(encode, canonicalize(instance)))) < len(instance):
                raise ValueError("uniqueItems")


class _CompiledSchema:
    def __init__(self, schema: Schema, property_names: Collection[str] = ()) -> None:
        self.upgraded = _UpgradedSchema(schema, property_names)
        self._registry = jsonschema_rs.Registry([(_BASE_URI, {"$defs": self.upgraded.definitions})])
        self._validators: dict[tuple[int, str | None], jsonschema_rs.Validator] = {}

    def is_valid(self, node: Any, value: Any, keyword: str | None = None) -> bool:
        """Validate `value` against a subschema, or against only one `keyword` of it."""
        key = (id(node), keyword)
        if key not in self._validators:
            if keyword is not None:
                names = (keyword, *_KEYWORD_SIBLINGS.get(keyword, ()))
                node = {name: node[name] for name in names if name in node}
            self._validators[key] = jsonschema_rs.Draft202012Validator(
                node,
                registry=self._registry,
                offline=True,
                validate_formats=True,
                pattern_options=jsonschema_rs.RegexOptions(),
                keywords={
                    _BACKTRACKING_PATTERN: _BacktrackingPattern,
                    _INVALID_RULE: _InvalidRule,
                    "uniqueItems": _UniqueItems,
                },
            )
        return self._validators[key].is_valid(value)

    def find_violations(
        self, node: Any, value: Any, path: Path, visited: set[tuple[int, Path]]
    ) -> Iterator[_Violation]:
        if self.is_valid(node, value) or (id(node), path) in visited:
            return
        visited.add((id(node), path))
        if node is False:
            yield path, "is not allowed"
            return
        for child, key in self._get_members(node, value):
            yield from self.find_violations(child, value[key], (*path, key), visited)
        for keyword in node:
            if keyword in (*_MEMBER_KEYWORDS, *_UNEVALUATED_KEYWORDS) or self.is_valid(node, value, keyword):
                continue
            if children := self._get_causes(node, keyword, value):
                for child in children:
                    yield from self.find_violations(child, value, path, visited)
            elif keyword in _FORMAT_KEYWORDS:
                yield path, "has the wrong format"
            else:
                yield path, f"breaks the schema's rule {keyword}"
        for keyword in _UNEVALUATED_KEYWORDS:
            # These depend on every other keyword, so they are the cause only if none of those is.
            if keyword in node and self._is_only_cause(node, value):
                yield path, f"breaks the schema's rule {keyword}"

    def _is_only_cause(self, node: Schema, value: Any) -> bool:
        others = [keyword for keyword in node if keyword not in (*_MEMBER_KEYWORDS, *_UNEVALUATED_KEYWORDS)]
        return all(self.is_valid(node, value, keyword) for keyword in others) and all(
            self.is_valid(child, value[key]) for child, key in self._get_members(node, value)
        )

    def _get_members(self, node: Schema, value: Any) -> Iterator[tuple[Any, Any]]:
        """Yield each subschema that applies to a field or an item, with the key or index."""
        if isinstance(value, list):
            prefix = node.get("prefixItems", ())
            for index in range(len(value)):
                yield prefix[index] if index < len(prefix) else node.get("items", True), index
        elif isinstance(value, dict):
            patterns = node.get("patternProperties", {})
            for name in value:
                children = [child for pattern, child in patterns.items() if search_pattern(pattern, name)]
                if name in node.get("properties", ()):
                    children.append(node["properties"][name])
                for child in children or [node.get("additionalProperties", True)]:
                    yield child, name

    def _get_causes(self, node: Schema, keyword: str, value: Any) -> list[Any]:
        """Return the subschemas that explain why `keyword` failed, if it has any."""
        if keyword == "$ref":
            return [self.upgraded.resolve_reference(node[keyword])]
        if keyword == "allOf":
            return list(node[keyword])
        if keyword == "if":
            return [node["then" if self.is_valid(node["if"], value) else "else"]]
        if keyword in ("anyOf", "oneOf"):
            candidates = [branch for branch in node[keyword] if self._is_candidate(branch, value, set())]
            if len(candidates) == 1:
                return candidates
        return []

    def _is_candidate(self, node: Any, value: Any, visited: set[int]) -> bool:
        """Return whether `value` has the type and the tag of a union's branch."""
        if isinstance(node, bool) or id(node) in visited:
            return node is not False
        visited.add(id(node))
        if not self.is_valid(node, value, "type"):
            return False
        if isinstance(value, dict):
            for name, field in node.get("properties", {}).items():
                is_tag = isinstance(field, dict) and ("const" in field or len(field.get("enum", ())) == 1)
                if is_tag and name in value and not self.is_valid(field, value[name]):
                    return False
        parents = list(node.get("allOf", ()))
        if "$ref" in node:
            parents.append(self.upgraded.resolve_reference(node["$ref"]))
        return all(self._is_candidate(parent, value, visited) for parent in parents)


class Validator:
    """Compiles its schema on first use. Both methods raise UncheckedValueError."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._compiled: _CompiledSchema | None = None

    def is_valid(self, value: Any) -> bool:
        return not self.find_violations(value, 0)

    def find_violations(self, value: Any, max_count: int) -> list[_Violation]:
        """Return at least one violation if `value` is invalid. With a `max_count` of 0 none is located."""
        errors: list[UncheckedValueError] = []
        try:
            with share_timeout(), _keyword_errors.set(errors):
                violations = self._validate_value(map_floats(value, to_exact_number), max_count)
        except UnicodeEncodeError:
            raise UncheckedValueError("a string contains an unpaired surrogate") from None
        except RecursionError:
            raise UncheckedValueError("it is nested too deeply") from None
        except jsonschema_rs.ValidationError as error:
            raise UncheckedValueError(f"the schema is invalid ({error.message[:200]})") from None
        except ValueError as error:
            raise UncheckedValueError(error) from None
        if errors:
            raise errors[0]
        return violations

    def _validate_value(self, value: Any, max_count: int) -> list[_Violation]:
        compiled = self._compiled = self._compiled or _CompiledSchema(self._schema)
        if compiled.upgraded.depends_on_instance:
            names = {name for _, each in _walk_value(value) if isinstance(each, dict) for name in each}
            compiled = _CompiledSchema(self._schema, names)
        root = compiled.upgraded.root
        if compiled.is_valid(root, value) or _keyword_errors.get():
            return []
        violations = list(islice(compiled.find_violations(root, value, (), set()), max_count))
        return violations or [((), "does not match the schema")]


def list_violations(validator: Validator, value: Any, exact_schema: Schema, max_count: int) -> list[Problem]:
    """Return problems that name the rule and never quote `value`. `exact_schema` supplies their hints."""
    try:
        violations = validator.find_violations(value, max_count)
    except UncheckedValueError as error:
        path: Path = ()
        if error.instance is not None:
            path = next((location for location, each in _walk_value(value) if each == error.instance), ())
        violations = [(path, str(error))]
    problems = []
    for path, message in violations:
        schema = exact_schema
        for step in path:
            schema = find_member_schema(schema, step)
        problems.append(Problem(path, message, schema))
    return problems


def _walk_value(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk_value(item, (*path, key))
