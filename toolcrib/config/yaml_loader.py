"""Loads YAML as JSON data with line numbers, for OpenAPI documents and release plans.

PyYAML's loaders create dates, read `no` as false and `1:30` as 90, and expand aliases without a limit.
So PyYAML only parses, and the values are built from its events.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import yaml

from toolcrib.config.syntax_errors import explain_yaml_error

MAX_DEPTH = 200
MAX_ALIASED_VALUES = 1_000_000
"""The number of values that all aliases together may expand to."""

type Location = tuple[str | int, ...]
"""The keys and indexes that lead from the root to a value."""

_FAST_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STRING_TAG = "tag:yaml.org,2002:str"
_MERGE_KEY = "<<"
_CONSTANTS = {
    **dict.fromkeys(("", "~", "null", "Null", "NULL")),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9]*)")
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")


class YamlError(ValueError):
    """The YAML is invalid or exceeds a limit. `reason` never quotes a scalar, which may be a secret."""

    def __init__(self, reason: str, line: int | None = None, location: Location = ()) -> None:
        super().__init__(reason if line is None else f"line {line}: {reason}")
        self.reason = reason
        self.line = line
        self.location = location


@dataclass(slots=True)
class YamlNode:
    """A value and its source position, with aliases and merge keys resolved."""

    data: Any
    """The value as JSON data, including all descendants."""
    line: int
    """The 1-based line on which the value starts or, in a mapping, the line of its key."""
    children: Mapping[Any, YamlNode] | None = None
    """The nodes of a mapping by key, or of a sequence by index. None for a scalar."""
    unquoted_text: str | None = None
    """The source text of an unquoted scalar, for callers that have their own typing rules."""
    tag: str | None = None
    value_count: int = 1
    """The number of values in this subtree, with aliases expanded."""

    def find_line(self, location: Location) -> int | None:
        """Return the line of the deepest descendant along `location`, or None if there is none."""
        node, line = self, None
        for segment in location:
            if node.children is None or segment not in node.children:
                break
            node = node.children[segment]
            line = node.line
        return line


def load_yaml(content: bytes, *, strict: bool = False) -> YamlNode:
    """Parse one YAML document; the `data` of an empty one is None. Raises YamlError.

    `strict` rejects every duplicate key, and keys that are not scalars. Otherwise a key may be repeated with
    an equal value, as happens in published OpenAPI documents.
    """
    # libyaml is much faster, but rejects `{key:}` and escaped surrogate pairs, which plans may contain.
    parser = yaml.BaseLoader if strict else _FAST_PARSER
    builder = _TreeBuilder(strict)
    try:
        for event in yaml.parse(content, parser):
            builder.handle_event(event)
    except yaml.reader.ReaderError as error:
        reason = f"This is not UTF-8 text ({error.reason}, at position {error.position}). Save it as UTF-8."
        raise YamlError(reason) from None
    except yaml.MarkedYAMLError as error:
        raise _convert_syntax_error(error, content) from None
    documents = [node for node in builder.documents if node.data is not None]
    if len(documents) > 1:
        raise YamlError("The file contains several YAML documents. Keep one.", documents[1].line)
    return documents[0] if documents else YamlNode(None, line=1)


@dataclass
class _Collection:
    """A sequence or mapping whose end event has not arrived. A mapping's keys and values alternate."""

    start_event: Any
    nodes: list[YamlNode] = field(default_factory=list)
    is_mapping: bool = False


class _TreeBuilder:
    """Builds nodes from parser events, with an explicit stack instead of recursion."""

    def __init__(self, strict: bool) -> None:
        self.documents: list[YamlNode] = []
        self._strict = strict
        self._stack = [_Collection(None, self.documents)]
        self._anchors: dict[str, YamlNode] = {}
        self._aliased_value_count = 0

    def handle_event(self, event: Any) -> None:
        if isinstance(event, yaml.ScalarEvent):
            self._add_node(self._build_scalar(event), event.anchor)
        elif isinstance(event, yaml.CollectionStartEvent):
            if len(self._stack) > MAX_DEPTH:
                raise YamlError(f"The data is nested more than {MAX_DEPTH} levels deep.", _get_line(event))
            self._stack.append(_Collection(event, is_mapping=isinstance(event, yaml.MappingStartEvent)))
        elif isinstance(event, yaml.CollectionEndEvent):
            collection = self._stack.pop()
            self._add_node(self._build_collection(collection), collection.start_event.anchor)
        elif isinstance(event, yaml.AliasEvent):
            self._add_node(self._resolve_alias(event), anchor=None)

    def _add_node(self, node: YamlNode, anchor: str | None) -> None:
        if anchor:
            self._anchors[anchor] = node
        self._stack[-1].nodes.append(node)

    def _build_scalar(self, event: Any) -> YamlNode:
        node = YamlNode(event.value, _get_line(event), tag=event.tag)
        if event.style:
            return node
        node.unquoted_text = event.value
        parent = self._stack[-1]
        is_key = parent.is_mapping and len(parent.nodes) % 2 == 0
        if not is_key and event.tag != _STRING_TAG:
            node.data = _parse_scalar(event.value, node.line)
        return node

    def _resolve_alias(self, event: Any) -> YamlNode:
        node = self._anchors.get(event.anchor)
        if node is None:
            reason = (
                f"The alias *{event.anchor} is undefined or refers to itself. "
                "Define its anchor first, or quote text that starts with *."
            )
            raise YamlError(reason, _get_line(event))
        self._aliased_value_count += node.value_count
        if self._aliased_value_count > MAX_ALIASED_VALUES:
            reason = f"The aliases expand to more than {MAX_ALIASED_VALUES:,} values. Use fewer aliases."
            raise YamlError(reason, _get_line(event))
        return node

    def _build_collection(self, collection: _Collection) -> YamlNode:
        data: Any
        children: Mapping[Any, YamlNode]
        if collection.is_mapping:
            children = self._build_entries(collection.nodes)
            data = {key: child.data for key, child in children.items()}
        else:
            children = dict(enumerate(collection.nodes))
            data = [child.data for child in collection.nodes]
        event = collection.start_event
        value_count = 1 + sum(node.value_count for node in collection.nodes)
        return YamlNode(data, _get_line(event), children, tag=event.tag, value_count=value_count)

    def _build_entries(self, keys_and_values: Sequence[YamlNode]) -> dict[str, YamlNode]:
        merged_entries: dict[str, YamlNode] = {}
        entries: dict[str, YamlNode] = {}
        for key_node, value_node in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
            if self._strict and key_node.children is not None:
                reason = "A key must be text. Quote a value that contains { }."
                raise YamlError(reason, key_node.line, self._get_location())
            key = str(key_node.data)
            if key == _MERGE_KEY:
                merged_entries = _get_merged_entries(value_node, key_node.line) | merged_entries
            elif key not in entries:
                if value_node.line != key_node.line:  # It is copied, because an alias may share it.
                    value_node = replace(value_node, line=key_node.line)
                entries[key] = value_node
            elif self._strict:
                location = (*self._get_location(), key)
                raise YamlError("This key is given twice. Keep one.", key_node.line, location)
            elif entries[key].data != value_node.data:
                raise YamlError(
                    f"The mapping has the key {key!r} twice, with different values.", key_node.line
                )
        return merged_entries | entries

    def _get_location(self) -> Location:
        """Return the location of the node that is being built."""
        location: list[str | int] = []
        for collection in self._stack[1:]:
            if not collection.is_mapping:
                location.append(len(collection.nodes))
            elif len(collection.nodes) % 2 == 1:
                location.append(str(collection.nodes[-1].data))
        return tuple(location)


def _get_merged_entries(node: YamlNode, line: int) -> dict[str, YamlNode]:
    """Return the entries that a merge key adds. In a sequence of mappings, earlier ones take precedence."""
    sources = [node]
    if isinstance(node.data, list) and node.children is not None:
        sources = list(node.children.values())
    entries: dict[str, YamlNode] = {}
    for source in sources:
        if not isinstance(source.data, dict) or source.children is None:
            raise YamlError("The value of << must be a mapping or a sequence of mappings.", line)
        entries = {**source.children, **entries}
    return entries


def _parse_scalar(text: str, line: int) -> Any:
    if _INTEGER.fullmatch(text):
        try:
            return int(text)
        except ValueError:
            raise YamlError(f"An integer of {len(text):,} digits is too long. Quote it.", line) from None
    if _FLOAT.fullmatch(text):
        return float(text)
    return _CONSTANTS.get(text, text)


def _get_line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _convert_syntax_error(error: yaml.MarkedYAMLError, content: bytes) -> YamlError:
    # str(error) quotes the source line, which may contain a secret.
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    context = error.context
    if context and error.context_mark and error.context_mark.line + 1 != line:
        context += f" from line {error.context_mark.line + 1}"
    problem = ", ".join(filter(None, [context, error.problem]))
    return YamlError(f"This is not YAML ({problem}). {explain_yaml_error(content, line)}", line)
