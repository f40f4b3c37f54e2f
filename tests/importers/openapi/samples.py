"""Seeded values for an exact schema. Most are valid; the tool rejects the others."""

import re
from re import _parser

FORMATS = {
    "date": "2026-01-31",
    "date-time": "2026-01-31T14:30:00Z",
    "uuid": "7c9e6679-7425-40de-944b-e07fc1f90ae7",
    "email": "ana@example.test",
    "uri": "https://example.test/a?b=c",
    "byte": "YWJj",
}
WORDS = ["plain", "two words", "a&b=c", "50%+1", "é?#"]


def generate_value(schema, random, depth=0):
    if "anyOf" in schema:
        return generate_value(random.choice(schema["anyOf"]), random, depth)
    if "enum" in schema:
        return random.choice(schema["enum"])
    kind = schema.get("type", "string")
    if kind == "object":
        return {
            name: generate_value(field, random, depth + 1)
            for name, field in schema.get("properties", {}).items()
            if name in schema["required"] or (depth < 4 and random.random() < 0.4)
        }
    if kind == "array":
        count = max(schema.get("minItems", 0), random.randint(1, 2) if depth < 5 else 0)
        return [generate_value(schema.get("items", {}), random, depth + 1) for _ in range(count)]
    if kind in ("integer", "number"):
        return min(max(random.randint(1, 9), schema.get("minimum", 0)), schema.get("maximum", 2**31))
    if kind != "string":
        return random.random() < 0.5 if kind == "boolean" else None
    if "pattern" in schema:
        try:
            return generate_match(_parser.parse(schema["pattern"]), random)
        except re.error:
            pass
    word = random.choice(WORDS).ljust(schema.get("minLength", 0), "x")[: schema.get("maxLength")]
    return FORMATS.get(schema.get("format"), word)


def generate_match(parsed, random):
    def generate_token(kind, value):
        match str(kind):
            case "LITERAL":
                return chr(value)
            case "RANGE":
                return chr(random.randint(*value))
            case "IN":
                return "x" if str(value[0][0]) == "NEGATE" else generate_token(*random.choice(value))
            case "MAX_REPEAT" | "MIN_REPEAT":
                return "".join(generate_match(value[2], random) for _ in range(max(value[0], 1)))
            case "SUBPATTERN":
                return generate_match(value[3], random)
            case "BRANCH":
                return generate_match(random.choice(value[1]), random)
            case "CATEGORY" | "ANY" | "NOT_LITERAL":
                return "1"
        return ""

    return "".join(generate_token(*token) for token in parsed)
