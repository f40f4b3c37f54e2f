"""The tools' argument and result types. Their names and descriptions are published to the model."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

# Lower case only, so that "Staging" and "staging" cannot count as different actions.
NAME_PATTERN = r"^[a-z0-9][a-z0-9_-]{0,63}$"

EnvironmentName = Annotated[str, Field(pattern=NAME_PATTERN, description="In lower case, such as staging.")]
ServiceName = Annotated[str, Field(pattern=NAME_PATTERN, description="In lower case, such as this-app.")]
JobId = Annotated[str, Field(pattern=NAME_PATTERN, description="A job that get_change_window lists.")]
Health = Literal["available", "degraded", "unavailable", "unreachable", "unknown"]


@dataclass(frozen=True)
class Runbook:
    uri: str
    title: str
    text: str


class RunbookMatch(BaseModel):
    uri: str = Field(description="Read this resource for the whole runbook.")
    title: str
    text: str = Field(description="The runbook, or its beginning if it is long.")
    complete: bool = Field(description="Whether text is the whole runbook.")


class RunbookMatches(BaseModel):
    runbooks: list[RunbookMatch] = Field(description="Best match first.")
    unreadable: list[str] = Field(default=[], description="Files that were not searched, and why.")


class ServiceStatus(BaseModel):
    service: str
    status: Health = Field(description="unreachable: no answer, so it is down or cut off from this server.")
    detail: str
    checked_at: datetime


class ChangeWindow(BaseModel):
    environment: str
    time_zone: str
    now: datetime
    is_open: bool
    closes_at: datetime | None = Field(description="Null if it is closed, or always open.")
    next_opens_at: datetime | None = Field(description="Null if it is always open, or never opens.")
    restartable_jobs: list[str] = Field(description="What restart_job accepts here while the window is open.")
    notice: str | None = Field(
        default=None,
        exclude_if=lambda notice: notice is None,
        description="A limit of this result. Tell the user.",
    )


class JobRun(BaseModel):
    status: Literal["accepted", "started", "finished"] = Field(
        description="accepted: Azure will try to start it. Only finished says that the job succeeded."
    )
    execution: str | None = Field(default=None, description="Azure's name for this run, once it has one.")
    output: str | None = Field(default=None, description="The end of what a command printed.")
