"""A parameter type's exact schema and validators."""

from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache, partial
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import core_schema

from toolcrib.schema.bounded import (
    CoreSchema,
    build_bounded_validator,
    transform_core_schema,
    walk_core_schema,
)
from toolcrib.schema.coercion import MAX_FREE_EXPONENT, is_coercible
from toolcrib.schema.exact import INPUT_VALIDATOR, Schema
from toolcrib.schema.exact_json import ExactFloat
from toolcrib.schema.generation import adapt_input_schema, generate_schema
from toolcrib.schema.traversal import walk_schema

# The core types that pydantic's lax mode fills by guessing, as when it reads `true` as 1.
_SCALAR_SCHEMAS: dict[str, Schema] = {
    "int": {"type": "integer"},
    "float": {"type": "number"},
    "bool": {"type": "boolean"},
    "date": {"type": "string", "format": "date"},
    "datetime": {"type": "string", "format": "date-time"},
    "time": {"type": "string"},
    "timedelta": {"type": "string"},
}
_JSON_SCALAR_TYPES = (str, int, float, bool, ExactFloat)


class ArgumentType:
    """The exact schema and the validators of one parameter type. Validators raise ValidationError."""

    def __init__(self, hint: Any) -> None:
        self.adapter: TypeAdapter[Any] = TypeAdapter(hint)
        self.core_types = {node["type"] for node in walk_core_schema(self.adapter.core_schema)}
        self._core_schema = adapt_input_schema(self.adapter.core_schema)
        self.schema = generate_schema(self._core_schema, "validation")

    @cached_property
    def has_decimals(self) -> bool:
        return any(schema.get("format") == "decimal" for schema in walk_schema(self.schema))

    @cached_property
    def has_input_validators(self) -> bool:
        return any(INPUT_VALIDATOR in schema for schema in walk_schema(self.schema))

    @cached_property
    def validate_value(self) -> Callable[[Any], Any]:
        is_unchanged = self._core_schema is self.adapter.core_schema
        return self._build_validator(self._core_schema, self.adapter.validator if is_unchanged else None)

    @cached_property
    def validate_large_value(self) -> Callable[[Any], Any]:
        """Reports only the first error in each collection."""
        return self._build_validator(self._core_schema, fail_fast=True)

    @cached_property
    def validate_deferred(self) -> Callable[[Any], Any]:
        """For the output of `DeferringCoercer`: applies coercion's rules after the author's validators."""
        return self._build_validator(transform_core_schema(self._core_schema, _add_checks), fail_fast=True)

    def _build_validator(
        self, schema: CoreSchema, prebuilt: Any = None, *, fail_fast: bool = False
    ) -> Callable[[Any], Any]:
        nodes = walk_schema(self.schema)
        allows_extra = any("properties" in node and node["additionalProperties"] for node in nodes)
        # Forbidding extra fields stops a union from selecting a member that would drop one.
        extra = None if allows_extra else "forbid"
        return partial(
            build_bounded_validator(schema, prebuilt, fail_fast=fail_fast), strict=False, extra=extra
        )


def _add_checks(node: CoreSchema) -> CoreSchema:
    kind = node["type"]
    if kind in _SCALAR_SCHEMAS:
        check = partial(_check_scalar, _SCALAR_SCHEMAS[kind])
        return core_schema.no_info_before_validator_function(check, node, ref=node.pop("ref", None))
    if kind == "enum":
        return core_schema.no_info_wrap_validator_function(_check_enum, node, ref=node.pop("ref", None))
    if kind == "decimal":
        return core_schema.no_info_after_validator_function(_check_exponent, node, ref=node.pop("ref", None))
    if kind in ("model", "dataclass", "typed-dict"):
        node["config"] = {"extra_fields_behavior": "forbid"} | node.get("config", {})
    return node


def _check_scalar(schema: Schema, value: Any) -> Any:
    if type(value) in _JSON_SCALAR_TYPES and not is_coercible(value, schema):
        raise ValueError("it has the wrong type or format")
    return value


def _check_enum(value: Any, handler: Callable[[Any], Any]) -> Any:
    member = handler(value)
    if type(value) is bool and type(member.value) in (int, float):
        raise ValueError("it has the wrong type or format")
    return member


def _check_exponent(number: Decimal) -> Decimal:
    """Digests write a number without its exponent, and coercion did not count this one."""
    if abs(number.adjusted()) > MAX_FREE_EXPONENT:
        raise ValueError(f"its exponent is not between -{MAX_FREE_EXPONENT} and {MAX_FREE_EXPONENT}")
    return number


@dataclass(frozen=True)
class _CacheKey:
    identity: object
    hint: Any = field(compare=False)


def get_cached_type[T](build: Callable[[Any], T], hint: Any, identity: object = None) -> T:
    """Return `build(hint)`, memoized: tools share a few types, which take most of the registration time.

    `identity` is the cache key for a `hint` that does not compare by value.
    """
    # The repr is part of the key because `int | str` equals `str | int`, yet their schemas differ.
    key = _CacheKey(identity or (hint, repr(hint)), hint)
    try:
        hash(key)
    except TypeError:  # The hint has unhashable metadata.
        return build(hint)
    built: T = _build_type(build, key)
    return built


@lru_cache(maxsize=4096)
def _build_type(build: Callable[[Any], Any], key: _CacheKey) -> Any:
    return build(key.hint)
