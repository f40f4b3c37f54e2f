"""Traversal of pydantic core schemas, and validation with bounded time and memory.

Pydantic keeps an error for every invalid item, validates a value again for every member of each enclosing
union, and may match patterns with `re`. The last two can take exponential time. All three are fixed on a copy
of the core schema.
"""

import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticCustomError, PydanticKnownError, SchemaError, SchemaValidator, core_schema

from toolcrib.schema.patterns import compile_matcher, search_pattern, share_timeout

type CoreSchema = Any

_COLLECTIONS = {"list", "deque", "tuple", "set", "frozenset", "dict", "frozendict", "ordered-dict", "counter"}
# These keys of a core schema hold data or serializers, never a validator.
_DATA_KEYS = {"default", "expected", "members", "metadata", "serialization", "custom_error_context"}
_UNION_ERROR = "recursive_union"
_MAX_UNION_CAUSES = 10
# A cached result omits the field counts by which pydantic breaks ties, so small values do not use the cache.
_MAX_UNCACHED_REPEATS = 200
_INLINE_FLAGS = {
    "a": re.ASCII,
    "u": re.UNICODE,
    "i": re.IGNORECASE,
    "m": re.MULTILINE,
    "s": re.DOTALL,
    "x": re.VERBOSE,
}


def walk_core_schema(root: CoreSchema) -> Iterator[CoreSchema]:
    """Yield `root` and each schema in it. References are not followed."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, dict):
            if _is_schema(node):
                yield node
            pending += _get_children(node).values()
        elif isinstance(node, list | tuple):
            pending += node


def transform_core_schema(node: CoreSchema, transform: Callable[[CoreSchema], CoreSchema]) -> CoreSchema:
    """Return a copy of `node` with `transform` applied to a copy of each schema in it, innermost first."""
    if type(node) in (list, tuple):
        return type(node)(transform_core_schema(item, transform) for item in node)
    if not isinstance(node, dict):
        return node
    copied = node | {
        key: transform_core_schema(child, transform) for key, child in _get_children(node).items()
    }
    return transform(copied) if _is_schema(node) else copied


def _is_schema(node: dict[Any, Any]) -> bool:
    """Return False for a mapping of fields or tags, in which "type" would be a name."""
    return isinstance(node.get("type"), str)


def _get_children(node: dict[Any, Any]) -> dict[Any, Any]:
    if not _is_schema(node):
        return node
    return {key: child for key, child in node.items() if key not in _DATA_KEYS}


class _UnionCache:
    """The results of recursive unions during one validation."""

    def __init__(self) -> None:
        self.repeat_count = 0
        # Each entry holds its input, so that the input's id is not reused.
        self.entries: dict[tuple[int, int], tuple[Any, Any, Any]] = {}


_union_cache: ContextVar[_UnionCache] = ContextVar("toolcrib_union_cache")


def build_bounded_validator(
    schema: CoreSchema,
    prebuilt: Any = None,
    *,
    method_name: str = "validate_python",
    fail_fast: bool = False,
    bounds_patterns: bool = False,
) -> Callable[..., Any]:
    """Return a validation function for `schema` that takes the options of `SchemaValidator`'s method.

    `prebuilt` is used if `schema` needs no change. `fail_fast` reports only the first error in each
    collection. `bounds_patterns` replaces `re` with an engine that is linear or has a timeout.
    """
    recursive_references = _find_recursive_references(schema)
    replaces_re = bounds_patterns and any(map(_uses_re, walk_core_schema(schema)))
    has_recursive_union = False

    def bound_node(node: CoreSchema) -> CoreSchema:
        nonlocal has_recursive_union
        kind = node["type"]
        if fail_fast and kind in _COLLECTIONS:
            node["fail_fast"] = True
        if replaces_re and kind == "str" and "pattern" in node:
            return _bound_pattern(node)
        if kind == "union" and _find_references(node) & recursive_references:
            has_recursive_union = True
            return _cache_union(node)
        return node

    if fail_fast or replaces_re or recursive_references:
        schema = transform_core_schema(schema, bound_node)
    validator = prebuilt
    if validator is None or fail_fast or replaces_re or has_recursive_union:
        # By default each model class would supply its own validator, which lacks the changes.
        validator = SchemaValidator(schema, _use_prebuilt=False)
    validate: Callable[..., Any] = getattr(validator, method_name)
    if not (replaces_re or has_recursive_union):
        return validate

    def validate_with_bounds(value: Any, **options: Any) -> Any:
        with _union_cache.set(_UnionCache()), share_timeout():
            return validate(value, **options)

    return validate_with_bounds


def list_errors(error: ValidationError, max_count: int) -> list[Any]:
    """Return the first entries of `error.errors()`, with a recursive union's error replaced by its causes."""
    return _expand_errors(error.errors(include_url=False, include_input=False), max_count)


def _expand_errors(errors: list[Any], max_count: int) -> list[Any]:
    expanded = []
    for error in errors[:max_count]:
        if error["type"] == _UNION_ERROR:
            expanded += [cause | {"loc": error["loc"] + cause["loc"]} for cause in error["ctx"]["causes"]]
        else:
            expanded.append(error)
    return expanded[:max_count]


def _list_closest_member_errors(union_error: ValidationError) -> list[Any]:
    """Return the errors of the union member that has the value's type and the fewest errors."""
    errors_by_member: dict[object, list[Any]] = {}
    for error in union_error.errors(include_url=False, include_input=False):
        errors_by_member.setdefault(error["loc"][:1], []).append(error)

    def rank_member(errors: list[Any]) -> tuple[bool, int]:
        has_wrong_type = len(errors[0]["loc"]) <= 1 and errors[0]["type"].endswith("_type")
        return has_wrong_type, len(errors)

    return _expand_errors(min(errors_by_member.values(), key=rank_member), _MAX_UNION_CAUSES)


def _cache_union(union: CoreSchema) -> CoreSchema:
    def validate_union(value: Any, handler: Any) -> Any:
        cache = _union_cache.get()
        key = (id(union), id(value))
        entry = cache.entries.get(key)
        if entry is not None:
            cache.repeat_count += 1
        if entry is None or cache.repeat_count <= _MAX_UNCACHED_REPEATS:
            try:
                entry = (value, handler(value), None)
            except ValidationError as error:
                # Keeping every member's errors would multiply them at each level.
                entry = (value, None, _list_closest_member_errors(error))
            if isinstance(value, dict | list):
                cache.entries[key] = entry
        _, result, causes = entry
        if causes is not None:
            raise PydanticCustomError(_UNION_ERROR, "No member of the union accepts it", {"causes": causes})
        return result

    reference = union.pop("ref", None)
    return core_schema.no_info_wrap_validator_function(validate_union, union, ref=reference)


def _find_references(schema: CoreSchema) -> set[str]:
    return {node["schema_ref"] for node in walk_core_schema(schema) if node["type"] == "definition-ref"}


def _find_recursive_references(schema: CoreSchema) -> set[str]:
    """Return the definitions from which a cycle can be reached."""
    graph = {definition["ref"]: _find_references(definition) for definition in schema.get("definitions", ())}
    while acyclic := [name for name, references in graph.items() if references.isdisjoint(graph)]:
        for name in acyclic:
            del graph[name]
    return set(graph)


def _uses_re(node: CoreSchema) -> bool:
    engines = (node.get("regex_engine"), (node.get("config") or {}).get("regex_engine"))
    return "python-re" in engines or isinstance(node.get("pattern"), re.Pattern)


def is_core_pattern(pattern: str) -> bool:
    """Return whether pydantic's linear-time engine can compile `pattern`."""
    try:
        compile_matcher(pattern)
    except SchemaError:
        return False
    return True


def _bound_pattern(schema: CoreSchema) -> CoreSchema:
    """Move a string schema's pattern to the linear-time engine, or else to one with a timeout."""
    if isinstance(schema["pattern"], str) and is_core_pattern(schema["pattern"]):
        return schema | {"regex_engine": "rust-regex"}
    compiled = re.compile(schema.pop("pattern"))
    flags = "".join(letter for letter, flag in _INLINE_FLAGS.items() if compiled.flags & flag)
    pattern = f"(?{flags}){compiled.pattern}"
    if is_core_pattern(pattern):
        return schema | {"pattern": pattern, "regex_engine": "rust-regex"}
    # The scoped flags keep \w and \d as `re` has them. The line break ends a verbose pattern's comment.
    terminator = "\n" if "x" in flags else ""
    pattern = f"(?{flags}:{compiled.pattern}{terminator})"

    def check_pattern(text: str) -> str:
        if not search_pattern(pattern, text):
            raise PydanticKnownError("string_pattern_mismatch", {"pattern": compiled.pattern})
        return text

    reference = schema.pop("ref", None)
    return core_schema.no_info_after_validator_function(check_pattern, schema, ref=reference)
