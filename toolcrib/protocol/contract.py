"""A server's contract: its tools, resources and prompts in canonical form, and their digest."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

from toolcrib.errors import describe_parse_error
from toolcrib.schema.traversal import COMPOSITION_KEYWORDS, MAPPING_KEYWORDS
from toolcrib.screening import redact

_UNUSUAL_NUMBER = r"[0-9](?:e[-+]|\.0\b|[0-9]{15})"

FORMAT = 1
DEFAULT_PATH = Path("schemas/contract.json")
"""Where `toolcrib freeze` writes, relative to an app."""
MAX_FILE_BYTES = 100_000_000

Kind = Literal["tools", "resources", "resourceTemplates", "prompts"]
type Entry = dict[str, Any]

FIELDS: dict[Kind, tuple[str, tuple[str, ...]]] = {
    "tools": ("name", ("title", "description", "inputSchema", "outputSchema", "annotations")),
    "resources": ("uri", ("name", "title", "description", "mimeType")),
    "resourceTemplates": ("uriTemplate", ("name", "title", "description", "mimeType")),
    "prompts": ("name", ("title", "description", "arguments")),
}
"""For each list: the field that identifies an entry, and the other fields that belong to the contract."""
_UNORDERED_KEYWORDS = {"required", "enum", "type", *COMPOSITION_KEYWORDS}
_DATA_KEYWORDS = {"default", "const", "examples", "example", "enum"}


class ContractError(ValueError):
    """The input is neither a contract nor a list of tools. The message names the cause."""


class ContractSource(Protocol):
    """The methods of `McpClient` that `Contract.read` uses."""

    async def list_all(self, kind: Kind) -> list[Entry]: ...

    async def read_resource(self, uri: str) -> str: ...


@dataclass(frozen=True)
class Contract:
    """What a server lists, without secrets and without any ordering that has no meaning."""

    entries: Mapping[Kind, Mapping[str, Entry]]
    """The entries of each kind, by name or URI. A plain list of tools has only the kind "tools"."""

    @classmethod
    def from_listing(cls, listing: Mapping[Any, Any]) -> Contract:
        """Build a contract from lists in their wire format, by kind. Raises ContractError."""
        try:
            return cls({kind: _index_entries(kind, listing[kind]) for kind in FIELDS if kind in listing})
        except RecursionError:
            raise ContractError("A schema is nested too deeply.") from None

    @classmethod
    async def read(cls, server: ContractSource, tools: list[Entry] | None = None) -> Contract:
        """Read a running server's contract, including the tools that toolcrib's tool search hides.

        `tools` is the result of `tools/list`, if the caller has it. Raises ContractError or McpClientError.
        """
        if tools is None:
            tools = await server.list_all("tools")
        listing = {kind: await server.list_all(kind) for kind in FIELDS if kind != "tools"}
        hidden_tools = []
        for tool in tools:
            if catalog_uri := get_controls(tool).get("catalog"):
                hidden_tools += parse_catalog(await server.read_resource(str(catalog_uri)))
        return cls.from_listing({"tools": [*tools, *hidden_tools], **listing})

    @classmethod
    def load(cls, path: Path) -> Contract:
        """Load a frozen contract, `{"tools": [...]}` or a `tools/list` response. Raises ContractError."""
        try:
            if path.stat().st_size > MAX_FILE_BYTES:
                raise ContractError(f"It is larger than {MAX_FILE_BYTES // 1_000_000} MB.")
            listing = _extract_listing(json.loads(path.read_bytes()))
            contract = cls.from_listing(listing)
            if listing.get("digest") and listing["digest"] != contract.digest:
                raise ContractError(
                    "It was edited after it was frozen: its digest is wrong. Freeze it again."
                )
        except OSError as error:
            raise ContractError(f"{path}: {error.strerror}.") from None
        except (ValueError, RecursionError) as error:
            raise ContractError(f"{path}: {describe_parse_error(error)}") from None
        return contract

    @property
    def tools(self) -> Mapping[str, Entry]:
        """The tools, by name."""
        return self.entries.get("tools", {})

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the four lists, serialized as RFC 8785 specifies."""
        members = [
            b'"%b":[%b]' % (kind.encode(), b",".join(map(_encode_rfc8785, entries)))
            for kind, entries in sorted(self._build_listing().items())
        ]
        canonical_json = b"{%b}" % b",".join(members)
        return f"sha256:{hashlib.sha256(canonical_json).hexdigest()}"

    def to_json(self) -> str:
        """Return the text of the file that `toolcrib freeze` writes."""
        document = {"format": FORMAT, "digest": self.digest, **self._build_listing()}
        return json.dumps(document, ensure_ascii=False, indent=2) + "\n"

    def _build_listing(self) -> dict[str, list[Entry]]:
        return {kind: list(self.entries.get(kind, {}).values()) for kind in FIELDS}


def get_controls(entry: Entry) -> dict[str, Any]:
    """Return the safeguards that a toolcrib server lists for a tool, resource or prompt."""
    meta = entry.get("_meta")
    controls = meta.get("toolcrib") if isinstance(meta, dict) else None
    return controls if isinstance(controls, dict) else {}


def parse_catalog(text: str) -> list[Any]:
    """Return the tools in the catalog resource of toolcrib's tool search. Raises ContractError."""
    try:
        tools = json.loads(text)["tools"]
    except ValueError, LookupError, TypeError, RecursionError:
        tools = None
    if not isinstance(tools, list):
        raise ContractError("The catalog that the tool search names is not a list of tools.")
    return tools


def _extract_listing(document: Any) -> dict[str, Any]:
    listing = document.get("result", document) if isinstance(document, dict) else {"tools": document}
    if not isinstance(listing, dict) or "tools" not in listing:
        raise ContractError('It has no "tools" list.')
    if listing.get("nextCursor"):
        raise ContractError("It is only one page of a list. Freeze the server's URL instead.")
    if listing.get("format", FORMAT) != FORMAT:
        raise ContractError(f"It has format {listing['format']!r}. Upgrade toolcrib to read it.")
    return listing


def _index_entries(kind: Kind, items: Any) -> dict[str, Entry]:
    key_field, other_fields = FIELDS[kind]
    if not isinstance(items, list):
        raise ContractError(f'"{kind}" must be a list.')
    entries: dict[str, Entry] = {}
    for position, item in enumerate(items, 1):
        if not isinstance(item, dict) or not isinstance(item.get(key_field), str):
            raise ContractError(f'Entry {position} of "{kind}" has no "{key_field}".')
        fields = [field for field in (key_field, *other_fields) if item.get(field) not in (None, "")]
        entry = {field: _canonicalize_schema(item[field]) for field in fields}
        if arguments := entry.pop("arguments", None):
            entry["arguments"] = _canonicalize_prompt_arguments(item[key_field], arguments)
        if meta := _extract_control_metadata(item.get("_meta")):
            entry["_meta"] = meta
        if entry[key_field] in entries:
            raise ContractError(f'"{kind}" lists {entry[key_field]!r} twice.')
        entries[entry[key_field]] = entry
    return dict(sorted(entries.items()))


def _canonicalize_prompt_arguments(prompt_name: str, arguments: Any) -> list[Entry]:
    if not isinstance(arguments, list) or not all(isinstance(argument, dict) for argument in arguments):
        raise ContractError(f"The arguments of the prompt {prompt_name!r} must be a list of objects.")
    by_name = {str(argument.get("name")): argument for argument in arguments}
    return [{field: value for field, value in by_name[name].items() if value} for name in sorted(by_name)]


def _extract_control_metadata(meta: Any) -> Any:
    """Keep only what governs a call. The rest of `_meta` can hold a URL with a key in it."""
    if not isinstance(meta, dict):
        return {}
    controls = {name: meta[name] for name in ("toolcrib", "ui") if isinstance(meta.get(name), dict)}
    toolbox = meta.get("tool_configuration")
    if isinstance(toolbox, dict) and "require_approval" in toolbox:
        controls["tool_configuration"] = {"require_approval": toolbox["require_approval"]}
    return _canonicalize_data(controls, sort_lists=True)


def _canonicalize_schema(schema: Any) -> Any:
    """Return a copy with sorted keys, and sorted lists where their order has no meaning.

    Stored digests depend on the output. Unlike `map_subschemas`, it also descends into unknown keywords.
    """
    if isinstance(schema, list):
        return [_canonicalize_schema(item) for item in schema]
    if not isinstance(schema, dict):
        return _canonicalize_data(schema)
    canonical = {}
    for keyword, value in sorted(schema.items()):
        if keyword in MAPPING_KEYWORDS and isinstance(value, dict):  # A name may equal a keyword.
            value = {name: _canonicalize_schema(value[name]) for name in sorted(value)}
        elif keyword in _DATA_KEYWORDS:
            value = _canonicalize_data(value)
        else:
            value = _canonicalize_schema(value)
        if keyword in _UNORDERED_KEYWORDS and isinstance(value, list):
            value.sort(key=json.dumps)
        canonical[keyword] = value
    return canonical


def _canonicalize_data(value: Any, *, sort_lists: bool = False) -> Any:
    if isinstance(value, str):
        # An unpaired surrogate has no UTF-8 encoding to hash. Stored digests depend on this escape.
        return redact(value if value.isascii() else value.encode(errors="backslashreplace").decode())
    if isinstance(value, dict):
        return {name: _canonicalize_data(value[name], sort_lists=sort_lists) for name in sorted(value)}
    if isinstance(value, list):
        items = [_canonicalize_data(item, sort_lists=sort_lists) for item in value]
        return sorted(items, key=json.dumps) if sort_lists else items
    if isinstance(value, float):
        if not math.isfinite(value):
            raise ContractError(f"{value} is not a JSON number.")
        if value.is_integer() and abs(value) < 2**53:
            return int(value)
        return float(value)  # An `ExactFloat` would be hashed with digits that the file does not keep.
    return value


def _encode_rfc8785(entry: Entry) -> bytes:
    """The rfc8785 package would double the time of `toolcrib diff`, so it gets only what `json` cannot do.

    The two differ in unusual numbers, and in how they sort keys with characters from U+D800.
    """
    text = json.dumps(entry, ensure_ascii=False, sort_keys=True, separators=(",", ":"))
    if (text.isascii() or max(text) < "\ud800") and not re.search(_UNUSUAL_NUMBER, text):
        return text.encode()

    import rfc8785

    return rfc8785.dumps(_convert_to_doubles(entry))


def _convert_to_doubles(value: Any) -> Any:
    """RFC 8785 supports only doubles, and schemas often have 64-bit integer bounds."""
    if isinstance(value, dict):
        return {name: _convert_to_doubles(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_convert_to_doubles(item) for item in value]
    if type(value) is int and abs(value) >= 2**53:
        return float(value) if abs(value) < 1e308 else str(value)
    return value
