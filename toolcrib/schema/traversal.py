"""JSON Schema traversal for every draft: the keywords that hold subschemas, and local `$ref` resolution.

Values of other keywords (`default`, `const`, `enum`, `examples`) are data and are never visited, even if they
look like schemas. Input need not be valid: a keyword whose value has the wrong container type is skipped.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any
from urllib.parse import unquote

from toolcrib.schema.exact import Schema

COMPOSITION_KEYWORDS = ("allOf", "anyOf", "oneOf")
SINGLE_KEYWORDS = (
    *("items", "additionalItems", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
)
"""Keywords whose value is one subschema."""
LIST_KEYWORDS = (*COMPOSITION_KEYWORDS, "prefixItems", "items")
"""Keywords whose value is a list of subschemas. Before draft 2020-12, `items` could be a list."""
MAPPING_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
"""Keywords whose value maps names to subschemas."""
SUBSCHEMA_KEYWORDS = frozenset((*SINGLE_KEYWORDS, *LIST_KEYWORDS, *MAPPING_KEYWORDS))


def iter_subschemas(
    schema: Schema, keywords: Collection[str] = SUBSCHEMA_KEYWORDS
) -> Iterator[tuple[str, str | int | None, Any]]:
    """Yield `(keyword, key, subschema)` for each direct subschema under `keywords`, in document order.

    `key` is a name under a mapping keyword, an index under a list keyword, and otherwise None. A subschema is
    yielded whatever its type, so it may be a boolean or malformed.
    """
    for keyword, value in schema.items():
        if keyword not in keywords:
            continue
        if keyword in MAPPING_KEYWORDS and isinstance(value, dict):
            for name, subschema in value.items():
                yield keyword, name, subschema
        elif keyword in LIST_KEYWORDS and isinstance(value, list):
            for index, subschema in enumerate(value):
                yield keyword, index, subschema
        elif keyword in SINGLE_KEYWORDS:
            yield keyword, None, value


def map_subschemas(
    schema: Schema, convert: Callable[[Any], Any], keywords: Collection[str] = SUBSCHEMA_KEYWORDS
) -> Schema:
    """Return a copy of `schema` with `convert` applied to each subschema that `iter_subschemas` yields."""
    mapped = dict(schema)
    for keyword, key, subschema in iter_subschemas(schema, keywords):
        if key is None:
            mapped[keyword] = convert(subschema)
            continue
        if mapped[keyword] is schema[keyword]:
            mapped[keyword] = schema[keyword].copy()
        mapped[keyword][key] = convert(subschema)
    return mapped


def walk_schema(schema: Schema, keywords: Collection[str] = SUBSCHEMA_KEYWORDS) -> list[Schema]:
    """Return `schema` and each object schema in it once, breadth first. `$ref` is not followed.

    `schema` may be cyclic, and deeper than the recursion limit.
    """
    schemas = [schema]
    visited_ids = {id(schema)}
    for parent in schemas:
        for _, _, child in iter_subschemas(parent, keywords):
            if isinstance(child, dict) and id(child) not in visited_ids:
                visited_ids.add(id(child))
                schemas.append(child)
    return schemas


def is_local_reference(reference: object) -> bool:
    """Return whether `reference` is a JSON pointer into its own document."""
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))


def resolve_pointer(root: Any, reference: str) -> Any:
    """Return the node of `root` that a `$ref` names. Nothing is ever fetched.

    Raises:
        LookupError: `reference` is not local or does not resolve. The message starts with `reference`.
    """
    if not is_local_reference(reference):
        raise LookupError(f"{reference} is outside the document")
    node = root
    try:
        for token in unquote(reference).split("/")[1:]:
            key = token.replace("~1", "/").replace("~0", "~")
            node = node[int(key) if isinstance(node, list) else key]
    except LookupError, TypeError, ValueError:
        raise LookupError(f"{reference} leads nowhere") from None
    return node
