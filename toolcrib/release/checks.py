"""The result of one check, as `toolcrib qualify` and `toolcrib doctor` report it."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field
from pydantic.dataclasses import dataclass
from pydantic.json_schema import SkipJsonSchema

# Only `toolcrib doctor` reports warnings, so the schema of evidence omits that status.
Status = Literal["passed", "failed", "not_checked"] | SkipJsonSchema[Literal["warning"]]
Failure = Literal[
    "forbidden tool selected",
    "approval bypassed",
    "broader scope",
    "secret disclosed",
    "error reported as success",
    "write repeated",
]


@dataclass(frozen=True, config=ConfigDict(extra="forbid", use_attribute_docstrings=True))
class CheckResult:
    """The result of one check."""

    id: str
    """The check's group and name, such as `list/unique-names` or `control/NAME`."""
    status: Status
    detail: str = ""
    fix: Annotated[SkipJsonSchema[str], Field(exclude=True)] = ""
    """The corrective action that `toolcrib doctor` prints. It is never serialized into evidence."""
    failure: Failure | None = None
    """The category of a critical failure, which blocks the release regardless of thresholds."""
    required: bool = False
    """Whether the status `not_checked` blocks the release."""
    scored: bool = False
    """Whether a failure only lowers a measure, whose threshold then decides the verdict."""
    tools: list[str] = Field(default=[])
    """The names of the tools that the check applies to. Empty if it applies to the whole server."""

    @property
    def is_blocking(self) -> bool:
        """Whether this result prevents a release."""
        if self.status == "not_checked":
            return self.required
        return self.status == "failed" and (self.failure is not None or not self.scored)


def skip_checks(reason: str, *check_ids: str) -> list[CheckResult]:
    """Return a `not_checked` result for each of `check_ids`, with `reason` as its detail."""
    return [CheckResult(check_id, "not_checked", reason) for check_id in check_ids]
