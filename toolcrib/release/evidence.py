"""The stored result of a qualification, and its verification against a plan."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, BaseModel, ConfigDict, ValidationError, model_validator

from toolcrib.errors import describe_parse_error
from toolcrib.release.checks import CheckResult
from toolcrib.release.diff import matches_pattern
from toolcrib.release.plan import Plan

FORMAT = 1


class EvidenceError(ValueError):
    """The evidence file is unreadable, invalid or in an unsupported format."""


class _EvidenceModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class ChangeRecord(_EvidenceModel):
    """A change from the baseline."""

    id: str
    level: str
    subject: str
    message: str
    reason: str | None = None
    """The reason that the plan declares for the change."""


class ConsumerRecord(_EvidenceModel):
    """The impact of the release on one consumer."""

    name: str
    follows: str
    affected: bool
    """Whether the consumer follows the default version, or is pinned to the candidate."""
    sensitive_tools: list[str] = []
    """The consumer's sensitive tools that changed or failed a check."""


class Evidence(_EvidenceModel):
    """The outcome of `toolcrib qualify`."""

    format: Literal[1] = 1
    verdict: Literal["passed", "failed"]
    version: str
    """The candidate version."""
    endpoint: str = ""
    owner: str = ""
    rollback_target: str | None = None
    contract_digest: str | None
    """The digest of the endpoint's contract. Null if that could not be read."""
    plan_digest: str
    toolbox_digest: str | None = None
    """The digest of the toolbox version's connections and policies. Null without a toolbox."""
    baseline_digest: str | None = None
    created_at: AwareDatetime
    expires_at: AwareDatetime
    checks: list[CheckResult] = []
    measures: dict[str, float | None] = {}
    """Values by measure name. Null if nothing was measured."""
    changes: list[ChangeRecord] = []
    consumers: list[ConsumerRecord] = []

    @model_validator(mode="after")
    def _validate_checks(self) -> Self:
        if any(check.status == "warning" or check.fix for check in self.checks):
            raise ValueError(
                "a check has the status `warning` or a `fix`, which only `toolcrib doctor` reports"
            )
        if self.verdict == "passed" and any(check.is_blocking for check in self.checks):
            raise ValueError("the verdict is `passed`, but a check blocks the release")
        return self

    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    @classmethod
    def load(cls, path: Path) -> Evidence:
        """Read the file at `path`. Raise `EvidenceError` if it is not valid evidence."""
        try:
            document = json.loads(path.read_bytes())
            if isinstance(document, dict) and document.get("format", FORMAT) != FORMAT:
                raise EvidenceError(
                    f"it has format {document['format']!r}, which needs another toolcrib release"
                )
            return cls.model_validate(document)
        except OSError as error:
            raise EvidenceError(f"{path}: {error.strerror}. `toolcrib qualify` writes it.") from None
        except ValidationError as error:
            first_error = error.errors()[0]
            reason = " ".join(
                [*map(str, first_error["loc"]), first_error["msg"].removeprefix("Value error, ")]
            )
        except (ValueError, RecursionError) as error:
            reason = describe_parse_error(error)
        raise EvidenceError(f"{path} is not usable evidence: {reason}. Qualify again.")

    def save(self, path: Path) -> None:
        """Write the evidence to `path` atomically, creating its directory if necessary."""
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f"{path.name}.partial")
        temporary_path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")
        temporary_path.replace(path)


# Every successful qualification has passed these checks, since release 0.1.0.
_MANDATORY_IDS = (
    "connect/initialize",
    *("list/complete", "list/unique-names", "list/names", "list/descriptions", "list/input-schemas"),
    *("list/stable", "diff/declared", "diff/forbidden"),
)


def find_evidence_problems(plan: Plan, evidence: Evidence) -> Iterator[str]:
    """Yield each reason why `evidence` does not satisfy `plan`. The stored verdict is not trusted."""
    required_ids, optional_ids = _list_expected_ids(plan)
    # Only a prompt scenario may fail without blocking, because a measure accounts for it.
    scored_ids = {scenario.check_id for scenario in plan.scenarios if scenario.prompt}
    present_ids = {check.id for check in evidence.checks}
    for check_id in sorted((required_ids | optional_ids) - present_ids):
        yield f"{check_id} is missing"
    for pattern in plan.require:
        matching_ids = {check_id for check_id in present_ids if matches_pattern(pattern, check_id)}
        required_ids |= matching_ids
        if not matching_ids:
            yield f"no check matches the required {pattern}"

    for check in evidence.checks:
        is_scored = check.scored and check.id in scored_ids
        if check.failure or (check.status == "failed" and not is_scored):
            yield f"{check.id} failed"
        elif check.status == "not_checked" and (check.id in required_ids or check.required):
            yield f"{check.id} was not checked"

    passed_ids = {check.id for check in evidence.checks if check.status == "passed"}
    for name, threshold in plan.thresholds:
        value = evidence.measures.get(name)
        if value is None:
            if f"measure/{name}" in passed_ids:
                yield f"measure/{name} has no value"
        elif not _meets_threshold(name, value, threshold):
            yield f"measure/{name} is {value:g}, and its threshold is {threshold:g}"


def _meets_threshold(name: str, value: float, threshold: float) -> bool:
    threshold = round(threshold, 4)  # Evidence stores measures rounded to 4 decimal places.
    return value <= threshold if name == "p95_latency_ms" else value >= threshold


def _list_expected_ids(plan: Plan) -> tuple[set[str], set[str]]:
    """Return the ids of the checks that must have run, and of those that need only be present."""
    required_ids = {*_MANDATORY_IDS, *(control.check_id for control in plan.controls)}
    optional_ids = {"list/portable-schemas", "secrets/results", "secrets/traces"}
    optional_ids.update(f"measure/{name}" for name, _ in plan.thresholds)
    if plan.toolbox:
        required_ids.add("toolbox/version")
    if plan.traces:
        required_ids.add("secrets/traces")
    for scenario in plan.scenarios:
        if scenario.calls or plan.model:
            required_ids.add(scenario.check_id)
        else:
            optional_ids.add(scenario.check_id)
    return required_ids, optional_ids
