"""Reduces an upstream result to the fields that can be screened, and validates it against its schema."""

import re
from base64 import b64decode
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from toolcrib.content import Block, Output, build_text_block
from toolcrib.definitions.returns import Returns, marker_breaks_format
from toolcrib.importers.tool import render_exact_json
from toolcrib.schema.exact import Schema
from toolcrib.schema.exact_json import contains_exact_float, decode_json, encode_json
from toolcrib.text import replace_surrogates

MAX_BLOCKS = 1000
MERGE_THRESHOLD = 20
"""Above this many blocks, adjacent text blocks are merged, since each delimiter costs the model tokens."""

_MEDIA_TYPE = re.compile(r"[\w.+-]{1,64}/[\w.+-]{1,127}(; ?[\w-]{1,32}=[\w.\"-]{1,64}){0,3}", re.ASCII)
_TEXT_MEDIA_TYPE = re.compile(r"text/|[^;]*[/+](json|xml|yaml)(;|$)", re.IGNORECASE)


class UpstreamResult(dict[str, Any]):
    """An MCP result from the upstream server, as opposed to a fallback's or `reconcile` hook's value."""


class UpstreamReturns(Returns):
    """Converts an upstream tool's return value. `schemas` is the result of `build_output_schemas`."""

    def __init__(self, schemas: tuple[Schema, Schema] | None) -> None:
        self._enforced_schema = schemas[0] if schemas else None
        super().__init__(self._build_output, schemas[1] if schemas else None)

    def revalidate_data(self, data: Any) -> None:
        self._validate_data(data)
        if marker_breaks_format(self.schema, data):
            raise ValueError("a redaction marker replaced a value whose schema has a format")

    def _build_output(self, value: Any) -> Output:
        if type(value) is UpstreamResult:
            output = _convert_result(value, self.schema is not None)
        else:
            output = render_exact_json(value)
        if self._enforced_schema is not None:
            self._validate_data(output.structured_json and from_json(output.structured_json))
        return output

    def _validate_data(self, data: Any) -> None:
        if self._enforced_schema is None:
            return
        if not isinstance(data, dict) or not self._validator.is_valid(data):
            raise ValueError("its structured content does not match the upstream tool's output schema")

    @cached_property
    def _validator(self) -> Any:
        from toolcrib.schema.validation import Validator

        return Validator(self._enforced_schema or {})


def _convert_result(result: UpstreamResult, has_output_schema: bool) -> Output:
    blocks = [_sanitize_block(block) for block in result.get("content") or ()]
    data = result.get("structuredContent")
    if len(blocks) == 1 and "text" in blocks[0] and (data is not None or has_output_schema):
        with suppress(ValueError):
            text_data = decode_json(blocks[0]["text"].encode())
            # A gateway may forward only the text, or round the numbers of only one of the two.
            if data is None or text_data == data:
                if contains_exact_float(data):
                    return render_exact_json(data)
                return render_exact_json(text_data)
    if data is not None and not blocks:
        return render_exact_json(data)
    text = None if data is None else encode_json(data).decode()
    if text and not any("text" in block for block in blocks):  # Some agents read nothing else.
        blocks.append(build_text_block(text))
    if len(blocks) > MERGE_THRESHOLD:
        blocks = _merge_text_blocks(blocks)
    if len(blocks) > MAX_BLOCKS:
        raise ValueError(f"it has more than {MAX_BLOCKS} blocks")
    return Output(blocks, text if isinstance(data, dict) else None, form="mixed")


def _merge_text_blocks(blocks: list[Block]) -> list[Block]:
    merged: list[Block] = []
    for is_text, group in groupby(blocks, lambda block: "text" in block):
        if is_text:
            merged.append(build_text_block("\n".join(block["text"] for block in group)))
        else:
            merged += group
    return merged


def _sanitize_block(block: Block) -> Block:
    """Keep only the fields that screening inspects. Any other could carry unscreened text."""
    match block["type"]:
        case "text":
            return build_text_block(_require_text(block["text"]))
        case "image" | "audio":
            b64decode(block["data"], validate=True)
            return {
                "type": block["type"],
                "data": block["data"],
                "mimeType": _extract_media_type(block)["mimeType"],
            }
        case "resource_link":
            fields = ["uri", "name", *(["description"] if block.get("description") else [])]
            return {
                "type": "resource_link",
                **{name: _require_text(block[name]) for name in fields},
                **_extract_media_type(block),
            }
        case "resource":
            return {"type": "resource", "resource": _sanitize_resource(block["resource"])}
    raise ValueError("it has a block of an unknown type")


def _sanitize_resource(resource: Block) -> Block:
    contents = {"uri": _require_text(resource["uri"]), **_extract_media_type(resource)}
    if resource.get("blob") is None:
        return contents | {"text": _require_text(resource["text"])}
    data = b64decode(resource["blob"], validate=True)
    # A client would show such a blob as text, so it must be screened.
    if _TEXT_MEDIA_TYPE.match(contents.get("mimeType", "")):
        with suppress(UnicodeDecodeError):
            return contents | {"text": data.decode()}
    return contents | {"blob": resource["blob"]}


def _extract_media_type(block: Block) -> dict[str, str]:
    media_type = block.get("mimeType")
    if isinstance(media_type, str) and _MEDIA_TYPE.fullmatch(media_type):
        return {"mimeType": media_type}
    return {}


def _require_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a text field of a block is not a string")
    return replace_surrogates(value)  # JavaScript servers may truncate a string inside a surrogate pair.
