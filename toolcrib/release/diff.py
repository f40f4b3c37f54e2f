"""Compares two contracts, assigns a level to each change, and formats the changes."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from toolcrib.protocol.contract import FIELDS, Contract, Entry, get_controls
from toolcrib.release.schema_diff import (
    Difference,
    classify_change,
    compare_schemas,
    format_change,
    is_same_json,
)

Level = Literal["breaking", "widening", "selection", "safe"]
LEVELS: tuple[Level, ...] = ("breaking", "widening", "selection", "safe")


class Rule(NamedTuple):
    """A category of change. Its key in `RULES` is public: plans refer to it."""

    level: Level
    description: str


# Each value is the level in an input schema, the level in an output schema, and the description.
# Allowing more values breaks no caller in an input, but weakens a guarantee in an output.
_SCHEMA_RULES: dict[str, tuple[Level, Level, str]] = {
    "type-changed": ("breaking", "breaking", "The type changed"),
    "type-added": ("widening", "breaking", "Another type or union member is allowed"),
    "type-removed": ("breaking", "safe", "A type or union member is no longer allowed"),
    "enum-widened": ("widening", "breaking", "More values are allowed"),
    "enum-narrowed": ("breaking", "safe", "Fewer values are allowed"),
    "bound-relaxed": ("widening", "breaking", "A bound was relaxed"),
    "bound-tightened": ("breaking", "safe", "A bound was tightened"),
    "pattern-removed": ("widening", "breaking", "A pattern or format was removed"),
    "pattern-added": ("breaking", "safe", "A pattern or format was added"),
    "pattern-changed": ("breaking", "breaking", "A pattern or format changed"),
    "field-added": ("safe", "safe", "An optional field was added"),
    "field-removed": ("breaking", "breaking", "A field was removed"),
    "field-required": ("breaking", "safe", "A field is newly required"),
    "field-optional": ("widening", "breaking", "A required field became optional"),
    "extra-fields-allowed": ("widening", "safe", "Undeclared fields are allowed"),
    "extra-fields-refused": ("breaking", "safe", "Undeclared fields are rejected"),
    "default-changed": ("widening", "safe", "A default changed"),
    "description-changed": ("selection", "selection", "A description changed"),
    "unknown-change": ("breaking", "breaking", "A change that no rule classifies"),
}

RULES: dict[str, Rule] = {
    "tool-added": Rule("safe", "A tool was added"),
    "tool-removed": Rule("breaking", "A tool was removed"),
    "write-tool-added": Rule("widening", "A tool that writes was added"),
    "resource-added": Rule("safe", "A resource was added"),
    "resource-removed": Rule("breaking", "A resource was removed"),
    "prompt-added": Rule("safe", "A prompt was added"),
    "prompt-removed": Rule("breaking", "A prompt was removed"),
    "description-changed": Rule("selection", "A description or title changed"),
    "mime-type-changed": Rule("breaking", "A resource's MIME type changed"),
    "output-schema-added": Rule("safe", "An output schema was added"),
    "output-schema-removed": Rule("breaking", "The output schema was removed"),
    "effect-changed": Rule("widening", "The effect changed, which determines duplicate protection"),
    "annotation-changed": Rule("widening", "An annotation that controls user confirmation changed"),
    "role-added": Rule("breaking", "Another role is required"),
    "role-removed": Rule("widening", "A role is no longer required"),
    "approval-added": Rule("breaking", "Calls now require an approval"),
    "approval-removed": Rule("widening", "Calls no longer require an approval"),
    "approval-changed": Rule("widening", "The approval policy changed"),
    "safeguard-added": Rule("breaking", "A safeguard that can reject or modify calls was added"),
    "safeguard-removed": Rule("widening", "A safeguard was removed"),
    "safeguard-changed": Rule("widening", "A safeguard changed"),
    "duplicate-window-extended": Rule("safe", "Duplicate calls are detected for longer"),
    "unknown-change": Rule("breaking", "A change that no rule classifies"),
    **{f"input-{name}": Rule(level, description) for name, (level, _, description) in _SCHEMA_RULES.items()},
    **{f"output-{name}": Rule(level, description) for name, (_, level, description) in _SCHEMA_RULES.items()},
}


_ENTRY_TYPES = {
    "tools": "tool",
    "resources": "resource",
    "resourceTemplates": "resource",
    "prompts": "prompt",
}
_SAFEGUARD_CONTROLS = ("same_action", "require_key", "read_first", "untrusted")
_DEFAULT_DUPLICATE_WINDOW_SECONDS = 86_400
# The defaults of the MCP specification, so that stating one explicitly is not a change.
_DEFAULT_HINTS = {
    "readOnlyHint": False,
    "destructiveHint": True,
    "idempotentHint": False,
    "openWorldHint": True,
}
# After these changes, the same input can validate to a different value.
_VALUE_CHANGING_RULES = {
    f"input-{name}"
    for name in ("default-changed", "type-changed", "type-added", "type-removed", "field-added")
}
_ORPHANED_CLAIMS_WARNING = (
    "A retry of an earlier call may not be detected as a duplicate, and would run again"
)
_MAX_MARKDOWN_LENGTH = 60_000  # GitHub rejects a comment of more than 65,536 characters.


@dataclass(frozen=True)
class Change:
    """One change between two contracts."""

    rule: str
    """A key of `RULES`."""
    subject: str
    """A tool's name, a resource's URI, or `prompt/NAME`."""
    path: str = ""
    detail: str = ""
    reason: str | None = None
    """The reason that a plan gives for the change, or None if the change is not declared."""
    orphans_claims: bool = False
    """Whether stored claims of a write may no longer match. That is breaking, whatever the rule's level."""

    @property
    def id(self) -> str:
        return f"{self.rule}:{self.subject}{self.path}"

    @property
    def level(self) -> Level:
        return "breaking" if self.orphans_claims else RULES[self.rule].level

    @property
    def message(self) -> str:
        message = RULES[self.rule].description
        if self.detail:
            message += f": {self.detail}"
        if self.orphans_claims:
            message += f". {_ORPHANED_CLAIMS_WARNING}"
        return message

    @property
    def is_blocking(self) -> bool:
        return self.level != "safe" and self.reason is None


def diff_contracts(old: Contract, new: Contract, declared: Mapping[str, str] | None = None) -> list[Change]:
    """Return one change for each id, the most severe first.

    A list, such as `prompts`, is compared only if both contracts have it. `declared` has reasons by change
    id, in which `*` is a wildcard.
    """
    changes: dict[str, Change] = {}
    for subject, difference in _iter_differences(old, new):
        change = Change(difference.rule, subject, difference.path, difference.detail)
        previous = changes.get(change.id, change)
        detail = previous.detail
        if change.detail not in detail:
            detail = f"{detail}; {change.detail}"
        orphans_claims = previous.orphans_claims or difference.orphans_claims
        changes[change.id] = replace(change, detail=detail, orphans_claims=orphans_claims)

    declared = declared or {}
    patterns = [pattern for pattern in declared if "*" in pattern]
    for change_id, change in changes.items():
        matching_reasons = (declared[pattern] for pattern in patterns if matches_pattern(pattern, change_id))
        changes[change_id] = replace(change, reason=declared.get(change_id) or next(matching_reasons, None))
    return sorted(changes.values(), key=lambda change: LEVELS.index(change.level))


def matches_pattern(pattern: str, text: str) -> bool:
    """Return whether all of `text` matches `pattern`, in which `*` is the only wildcard."""
    expression = ".*".join(map(re.escape, re.split(r"\*+", pattern)))
    return re.fullmatch(expression, text, re.DOTALL) is not None


def _iter_differences(old: Contract, new: Contract) -> Iterator[tuple[str, Difference]]:
    """Yield each difference with its subject."""
    for list_name in FIELDS:
        if list_name not in old.entries or list_name not in new.entries:
            continue
        old_entries, new_entries = old.entries[list_name], new.entries[list_name]
        entry_type = _ENTRY_TYPES[list_name]
        for name in sorted({*old_entries, *new_entries}):
            subject = f"prompt/{name}" if entry_type == "prompt" else name
            if name not in new_entries:
                yield subject, Difference(f"{entry_type}-removed")
            elif name not in old_entries:
                is_write = get_controls(new_entries[name]).get("effect") in ("write", "idempotent")
                yield subject, Difference("write-tool-added" if is_write else f"{entry_type}-added")
            else:
                for difference in _compare_entries(old_entries[name], new_entries[name]):
                    yield subject, difference


def _compare_entries(old: Entry, new: Entry) -> Iterator[Difference]:
    if is_same_json(old, new):
        return
    for field in ("description", "title", "name"):
        yield from _compare_values("description-changed", old.get(field), new.get(field))
    yield from _compare_values("mime-type-changed", old.get("mimeType"), new.get("mimeType"))

    for difference in compare_schemas(_get_input_schema(old), _get_input_schema(new)):
        difference = difference._replace(rule=f"input-{difference.rule}")
        yield difference._replace(orphans_claims=_changes_action_value(difference, get_controls(old)))
    if "outputSchema" in old and "outputSchema" in new:
        for difference in compare_schemas(old["outputSchema"], new["outputSchema"]):
            yield difference._replace(rule=f"output-{difference.rule}")
    elif "outputSchema" in old:
        yield Difference("output-schema-removed")
    elif "outputSchema" in new:
        yield Difference("output-schema-added")

    yield from _compare_annotations(old.get("annotations", {}), new.get("annotations", {}))
    yield from _compare_controls(get_controls(old), get_controls(new))
    old_meta, new_meta = old.get("_meta", {}), new.get("_meta", {})
    for key, rule in (("tool_configuration", "approval-changed"), ("ui", "unknown-change")):
        yield from _compare_values(rule, old_meta.get(key), new_meta.get(key), f".{key}")


def _changes_action_value(difference: Difference, controls: dict[str, Any]) -> bool:
    """Return whether `difference` can change the validated value of a write's `same_action` argument."""
    if controls.get("effect") != "write":
        return False
    if difference.rule not in _VALUE_CHANGING_RULES and difference.keyword != "format":
        return False
    names = controls.get("same_action")
    if not isinstance(names, list):  # Without `same_action`, every argument sent is part of the action.
        is_new_argument = difference.rule == "input-field-added" and difference.path.count(".") == 1
        return not is_new_argument
    return any(f"{difference.path}.".startswith((f".{name}.", f".{name}[")) for name in names)


def _compare_values(rule: str, old: Any, new: Any, path: str = "") -> Iterator[Difference]:
    if not is_same_json(old, new):
        yield Difference(rule, path, format_change(old, new))


def _get_input_schema(entry: Entry) -> Any:
    """Return a tool's input schema, or the equivalent for a prompt. A missing schema means no arguments."""
    arguments = entry.get("arguments", ())
    properties = {
        str(argument.get("name")): {key: argument.get(key) for key in ("title", "description")}
        for argument in arguments
    }
    required = [str(argument.get("name")) for argument in arguments if argument.get("required")]
    schema = entry.get("inputSchema", {"type": "object", "properties": properties, "required": required})
    if isinstance(schema, dict) and schema.get("type") == "object":
        return {"properties": {}} | schema
    return schema


def _compare_annotations(old: Any, new: Any) -> Iterator[Difference]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        yield from _compare_values("unknown-change", old, new, ".annotations")
        return
    old, new = _DEFAULT_HINTS | old, _DEFAULT_HINTS | new
    for name in sorted({*old, *new}):
        if name in _DEFAULT_HINTS:
            rule = "annotation-changed"
        elif name == "title":
            rule = "description-changed"
        else:
            rule = "unknown-change"
        yield from _compare_values(rule, old.get(name), new.get(name), f".{name}")


def _compare_controls(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Difference]:
    is_write = "write" in (old.get("effect"), new.get("effect"))
    has_new_effect = old.get("effect") != new.get("effect")
    for name in sorted({*old, *new}):
        old_value, new_value = old.get(name), new.get(name)
        if is_same_json(old_value, new_value):
            continue
        if name in ("same_action", "duplicate_window") and has_new_effect and None in (old_value, new_value):
            continue  # Only a write has these, so `effect-changed` already covers the difference.
        identifies_claims = is_write and name in ("effect", "same_action", "scope")
        for difference in _compare_control(name, old_value, new_value):
            yield difference._replace(orphans_claims=True) if identifies_claims else difference


def _compare_control(name: str, old: Any, new: Any) -> Iterator[Difference]:
    detail = format_change(old, new)
    are_lists = isinstance(old, list | None) and isinstance(new, list | None)
    are_flags = isinstance(old, bool | None) and isinstance(new, bool | None)
    if name == "roles" and are_lists:
        yield from _compare_name_lists("role", "", old, new)
    elif name == "scope" and are_lists:
        yield from _compare_name_lists("safeguard", ".scope", old, new)
    elif name == "effect":
        yield Difference("effect-changed", "", detail)
    elif name == "approval":
        yield Difference(f"approval-{classify_change(old, new)}", "", detail)
    elif name in ("returns_secrets", "open_to_tenant") and are_flags:  # Setting one removes a safeguard.
        path = ".redaction" if name == "returns_secrets" else f".{name}"
        yield Difference("safeguard-removed" if new else "safeguard-added", path, detail)
    elif name == "duplicate_window":
        yield from _compare_duplicate_windows(old, new)
    elif name in _SAFEGUARD_CONTROLS:
        yield Difference(f"safeguard-{classify_change(old, new)}", f".{name}", detail)
    else:
        yield Difference("unknown-change", f".{name}", detail)


def _compare_name_lists(rule_prefix: str, path: str, old: Any, new: Any) -> Iterator[Difference]:
    old_names, new_names = set(map(str, old or ())), set(map(str, new or ()))
    for name in sorted(old_names - new_names):
        yield Difference(f"{rule_prefix}-removed", f"{path}.{name}")
    for name in sorted(new_names - old_names):
        yield Difference(f"{rule_prefix}-added", f"{path}.{name}")


def _compare_duplicate_windows(old: Any, new: Any) -> Iterator[Difference]:
    old_seconds = _DEFAULT_DUPLICATE_WINDOW_SECONDS if old is None else old
    new_seconds = _DEFAULT_DUPLICATE_WINDOW_SECONDS if new is None else new
    detail = format_change(old_seconds, new_seconds)
    if not {type(old_seconds), type(new_seconds)} <= {int, float}:
        yield Difference("unknown-change", ".duplicate_window", detail)
    elif new_seconds < old_seconds:
        yield Difference("safeguard-changed", ".duplicate_window", detail, orphans_claims=True)
    elif new_seconds > old_seconds:
        yield Difference("duplicate-window-extended", "", detail)


# Reports


def format_text(changes: Sequence[Change], *, with_summary: bool = True) -> str:
    """Return `changes` as a report for a terminal, followed by their counts if `with_summary` is true."""
    lines = []
    for change in changes:
        lines += [f"{change.level:<10}{join_lines(change.id)}", f"{'':<10}{join_lines(change.message)}"]
        if change.reason:
            lines.append(f"{'':<10}Accepted: {join_lines(change.reason)}")
    if with_summary:
        lines.append(_format_summary(changes))
    return "\n".join(lines)


def serialize_change(change: Change) -> dict[str, Any]:
    """Return `change` as the object that `toolcrib diff --json` prints."""
    names = ("id", "rule", "level", "subject", "path", "message", "reason")
    return {name: getattr(change, name) for name in names} | {"blocks": change.is_blocking}


def format_markdown(changes: Sequence[Change]) -> str:
    """Return `changes` as a pull request comment, blocking changes first, truncated to GitHub's limit."""
    report = f"### MCP contract\n\n{_format_summary(changes)}\n"
    if changes:
        report += "\n| Level | Id | Change | Accepted because |\n|---|---|---|---|\n"
    for index, change in enumerate(sorted(changes, key=lambda change: not change.is_blocking)):
        level = f"**{change.level}**" if change.is_blocking else change.level
        cells = map(_format_code_span, (change.id, change.message, change.reason))
        row = f"| {level} | {' | '.join(cells)} |\n"
        if len(report) + len(row) > _MAX_MARKDOWN_LENGTH:
            return f"{report}\nAnd {len(changes) - index} more; `toolcrib diff` lists them all.\n"
        report += row
    return report


def join_lines(text: str) -> str:
    """Return `text` on one line, so that a line break in a name cannot forge a row of a report."""
    return " ".join(text.splitlines())


def _format_summary(changes: Sequence[Change]) -> str:
    if not changes:
        return "No changes."
    level_counts = Counter(change.level for change in changes)
    counts = ", ".join(f"{level_counts[level]} {level}" for level in LEVELS if level_counts[level])
    if blocking_count := sum(change.is_blocking for change in changes):
        return f"Changes: {counts}. {blocking_count} must be accepted in the plan."
    return f"Changes: {counts}. None blocks a release."


def _format_code_span(text: str | None) -> str:
    """Return a table cell in which a server's text cannot become a link, an image, HTML or a mention."""
    if not text:
        return ""
    delimiter = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    # A table removes exactly one backslash before a pipe, and a code span keeps any others.
    escaped = join_lines(text).replace("|", "\\|")
    return f"{delimiter} {escaped} {delimiter}"
