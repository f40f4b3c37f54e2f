"""Parses the constraints that a portable schema states only in the last sentence of its description.

This is the inverse of `describe_expected`, which writes that sentence, for example for a decimal's bounds.
"""

import json
import re
from decimal import Decimal
from typing import NamedTuple

from toolcrib.schema.descriptions import RULES, describe_expected
from toolcrib.schema.exact import JSON_TYPES, Schema

_MAX_CONSTRAINT_SENTENCE_LENGTH = 4000
_STRING_FORMATS = (
    "date",
    "date-time",
    "iso-date-time",
    "time",
    "iso-time",
    "duration",
    "uuid",
    "uri",
    "email",
)
_DESCRIBED_SCHEMAS: list[Schema] = [
    *({"type": "string", "format": name} for name in _STRING_FORMATS),
    *({"type": name} for name in JSON_TYPES.values()),
]
_SCHEMAS_BY_PHRASE: dict[str, Schema] = {
    **{describe_expected(schema): schema for schema in _DESCRIBED_SCHEMAS},
    describe_expected({"type": "string", "format": "decimal"}): {"type": "decimal"},
}
_SENTENCE_START = re.compile(
    r"(?<!\S)(?:One of |"
    + "|".join(re.escape(phrase[0].upper() + phrase[1:]) for phrase in _SCHEMAS_BY_PHRASE)
    + ")"
)
_NUMBER_PATTERN = r"(-?[0-9]{1,400}(?:\.[0-9]{1,400})?(?:[eE][-+]?[0-9]{1,3})?)"
_NUMERIC_CLAUSES = {
    keyword: re.compile(template.format(_NUMBER_PATTERN))
    for keyword, template in RULES.items()
    if keyword != "pattern"
}
_PATTERN_PREFIX = ", " + RULES["pattern"].format("")
_CONTAINER_TYPES_BY_PREFIX = {"a list (each item: ": "array", "an object with ": "object"}
# Matches only outside the parentheses that enclose a list's items.
_MEMBER_SEPARATOR = re.compile(r"; or (?![^()]*\))")
_NULLABLE_SUFFIX = "May be null."


class ParsedDescription(NamedTuple):
    prose: list[str]
    """The author's text, followed by any phrase of the constraint sentence that `schema` omits."""
    schema: Schema
    """The constraints that the description states or, if it states none, those of the schema's keywords."""
    has_constraints: bool


def parse_description(schema: Schema) -> ParsedDescription:
    description: str = schema.get("description") or ""
    is_nullable = description.endswith(_NULLABLE_SUFFIX)
    description = description.removesuffix(_NULLABLE_SUFFIX).rstrip()
    null_members = [{"type": "null"}] if is_nullable else []

    if description.endswith("."):
        offset = max(len(description) - _MAX_CONSTRAINT_SENTENCE_LENGTH, 0)
        for match in reversed(list(_SENTENCE_START.finditer(description, offset))):
            sentence = description[match.start() : -1]
            if parsed := _parse_constraint_sentence(sentence[0].lower() + sentence[1:]):
                members, unparsed_phrases = parsed
                prose = [description[: match.start()].rstrip(), *unparsed_phrases]
                return ParsedDescription(prose, {"anyOf": members + null_members}, has_constraints=True)

    constraints = {key: schema[key] for key in ("type", "format", "enum", *RULES) if key in schema}
    return ParsedDescription([description], {"anyOf": [constraints, *null_members]}, is_nullable)


def _parse_constraint_sentence(sentence: str) -> tuple[list[Schema], list[str]] | None:
    """Return the union members and the partly parsed phrases, or None if `sentence` is ordinary text."""
    members = []
    unparsed_phrases = []
    for phrase in _MEMBER_SEPARATOR.split(sentence):
        phrase, constraints = _split_numeric_constraints(phrase)
        type_phrase, has_pattern, pattern = phrase.partition(_PATTERN_PREFIX)
        if container_type := _find_container_type(phrase):
            members.append({"type": container_type} | constraints)
            unparsed_phrases.append(phrase)
        elif type_phrase in _SCHEMAS_BY_PHRASE:
            if has_pattern:
                constraints["pattern"] = pattern
            members.append(_SCHEMAS_BY_PHRASE[type_phrase] | constraints)
        else:
            try:
                members.append({"enum": json.loads(f"[{phrase.removeprefix('one of ')}]")})
            except ValueError:
                return None
    return members, unparsed_phrases


def _find_container_type(phrase: str) -> str | None:
    for prefix, type_name in _CONTAINER_TYPES_BY_PREFIX.items():
        if phrase.startswith(prefix):
            return type_name
    return None


def _split_numeric_constraints(phrase: str) -> tuple[str, Schema]:
    """Return `phrase` without its trailing numeric clauses, and their values by keyword."""
    constraints: Schema = {}
    while True:
        remainder, _, clause = phrase.rpartition(", ")
        for keyword, expression in _NUMERIC_CLAUSES.items():
            if keyword not in constraints and (match := expression.fullmatch(clause)):
                number = Decimal(match[1])
                constraints[keyword] = int(number) if number == number.to_integral_value() else number
                phrase = remainder
                break
        else:
            return phrase, constraints
