"""Loads a release plan and its baseline, with errors that name the line and the fix."""

import re
from pathlib import Path
from typing import Any

from pydantic import (
    BaseModel,
    ValidationError,
)
from pydantic_core import ErrorDetails

from toolcrib.config.yaml_loader import Location, YamlError, YamlNode, load_yaml
from toolcrib.protocol.contract import DEFAULT_PATH, Contract, ContractError
from toolcrib.release.plan import DeclaredChange, Names, Plan, PlanError, Text, Toolbox
from toolcrib.release.toolbox_contract import convert_to_server_contract
from toolcrib.screening import redact

_MAX_FILE_BYTES = 2_000_000
_MAX_VALUES = 200_000
_MAX_DEPTH = 40
_MAX_REPORTED_ERRORS = 10

_JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(?P<fraction>(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?)")
# No model declares the types of the values under these keys, so they follow JSON syntax.
_UNTYPED_KEYS = ("arguments", "result")
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "This key is required. Add it.",
    "model_type": "Expected a mapping. Write `key: value`.",
    "dict_type": "Expected a mapping. Write `key: value`.",
    "list_type": "Expected a list. Write `[a, b]`, or `- ` before each item.",
    "string_type": "Expected a string. Quote it if it contains : { or [.",
    "bool_parsing": "Expected true or false.",
}


class _UnversionedToolbox(Toolbox):
    version: Any = None
    expected_default: Any = None


class _UnversionedPlan(Plan):
    toolbox: _UnversionedToolbox | None = None
    rollback_target: Any = None


class _DeclaredChanges(BaseModel):
    declared_changes: list[DeclaredChange] = []


class _BaselineSettings(BaseModel):
    baseline: Text
    forbidden_drift: Names = []


def load_plan(path: Path, *, with_versions: bool = True) -> Plan:
    """Read and validate a release plan, or raise `PlanError`.

    If `with_versions` is false, `rollback_target` and the toolbox's versions are not validated, so their
    environment variables need not be set.
    """
    plan = _PlanFile(path).validate_as(Plan if with_versions else _UnversionedPlan)
    plan._directory = path.absolute().parent
    return plan


def load_declared_changes(path: Path) -> dict[str, str]:
    """Return a plan's reasons by change id. Other keys are not validated, so need no variables."""
    changes = _PlanFile(path).validate_as(_DeclaredChanges).declared_changes
    return {change.id: change.reason for change in changes}


def load_baseline_settings(path: Path) -> tuple[Path, list[str]]:
    """Return a plan's `baseline` path and `forbidden_drift`. Other keys are not validated."""
    settings = _PlanFile(path).validate_as(_BaselineSettings)
    return path.parent / settings.baseline.replace("\\", "/"), settings.forbidden_drift


def load_baseline(plan: Plan) -> Contract:
    """Read the baseline with the server's own tool names, even if it was frozen from the plan's toolbox."""
    try:
        baseline = Contract.load(plan.resolve_path(plan.baseline))
    except ContractError as error:
        raise PlanError(f"`baseline` must name a file that `toolcrib accept` wrote. {error}") from None
    if plan.toolbox is None:
        return baseline
    for prefix in plan.toolbox.prefixes:
        if any(name.startswith(prefix) for name in baseline.tools):
            return convert_to_server_contract(baseline, prefix)
    return baseline


def validate_baseline_path(path: Path) -> None:
    """Raise `PlanError` if `path` is the file that `toolcrib freeze` overwrites."""
    if path.resolve().match(str(DEFAULT_PATH), case_sensitive=False):
        raise PlanError(
            f"`baseline` is {DEFAULT_PATH.as_posix()}, which `toolcrib freeze` overwrites, so the candidate "
            "would be compared with itself. In the plan, write:\n\n    baseline: baseline.json\n\n"
            "Then record the contract that is in production: toolcrib accept PLAN URL_OR_FILE"
        )


class _PlanFile:
    """A plan's YAML. Scalars remain strings until a model converts them, so `1.10` and `no` are preserved."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._value_count = 0
        self._root = self._load_root()
        if not isinstance(self._root.data, dict):
            raise PlanError(f"{path}: A plan is a mapping, with keys such as `owner:` and `baseline:`.")
        self._data = self._convert_node(self._root, (), is_untyped=False)

    def validate_as[M: BaseModel](self, model: type[M]) -> M:
        try:
            return model.model_validate(self._data)
        except ValidationError as error:
            lines = map(self._format_validation_error, error.errors()[:_MAX_REPORTED_ERRORS])
            raise PlanError("\n".join(lines)) from None

    def _load_root(self) -> YamlNode:
        try:
            if self._path.stat().st_size > _MAX_FILE_BYTES:
                raise PlanError(f"{self._path}: A plan is at most {_MAX_FILE_BYTES // 1_000_000} MB.")
            return load_yaml(self._path.read_bytes(), strict=True)
        except OSError as error:
            raise PlanError(f"{self._path}: {error.strerror}.") from None
        except YamlError as error:
            raise PlanError(self._format_error(error.line, error.location, error.reason)) from None

    def _convert_node(self, node: YamlNode, location: Location, *, is_untyped: bool) -> Any:
        self._value_count += 1
        if self._value_count > _MAX_VALUES or len(location) > _MAX_DEPTH:
            limits = f"{_MAX_VALUES:,} values or {_MAX_DEPTH} levels"
            message = f"With its aliases expanded, the plan has over {limits}. Use fewer aliases."
            raise self._build_error(location, message)
        if node.tag and node.tag.startswith("!") and node.tag != "!":
            raise self._build_error(location, "YAML tags are not supported. Quote text that starts with !.")
        if node.children is not None:
            values = {
                key: self._convert_node(
                    child, (*location, key), is_untyped=is_untyped or key in _UNTYPED_KEYS
                )
                for key, child in node.children.items()
            }
            if isinstance(node.data, list):
                return list(values.values())
            return {key: value for key, value in values.items() if is_untyped or value is not None}
        text = node.data if node.unquoted_text is None else node.unquoted_text
        if redact(text) != text:
            message = "This value contains a credential. Name its variable under `identities`."
            raise self._build_error(location, message)
        return text if node.unquoted_text is None else _parse_unquoted_scalar(text, is_untyped)

    def _build_error(self, location: Location, message: str) -> PlanError:
        return PlanError(self._format_error(self._root.find_line(location), location, message))

    def _format_validation_error(self, error: ErrorDetails) -> str:
        """Return the message without the input value, which may be a credential."""
        location = (*error["loc"], *error.get("ctx", {}).get("relative_location", ()))
        default_message = error["msg"].removeprefix("Value error, ").rstrip(".")
        message = _MESSAGES_BY_ERROR_TYPE.get(error["type"], default_message)
        if not message.endswith((".", "?")):
            message += "."
        return self._format_error(self._root.find_line(location), location, message)

    def _format_error(self, line: int | None, location: Location, message: str) -> str:
        prefix = str(self._path)
        if line is not None:
            prefix += f", line {line}"
        if key := "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location[:8]):
            prefix += f": `{key[1:]}`"
        return redact(f"{prefix}: {message}")


def _parse_unquoted_scalar(text: str, is_untyped: bool) -> Any:
    if text.lower() in ("", "~", "null"):
        return None
    if is_untyped and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if is_untyped and (match := _JSON_NUMBER.fullmatch(text)):
        return float(text) if match["fraction"] else int(text)
    return text
