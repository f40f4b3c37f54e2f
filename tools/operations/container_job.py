"""Starting a Container Apps job, and reconciling a start whose response was lost."""

from datetime import datetime, timedelta

from pydantic import AliasPath, AwareDatetime, BaseModel, ConfigDict, Field

from toolcrib import BackendError, HttpClient, Outcome
from tools.operations.models import JobRun

# How long after an attempt its execution may still appear.
MAX_START_DELAY = timedelta(minutes=15)
# An execution that starts later than this may be an operator's manual restart.
MAX_ATTRIBUTABLE_DELAY = timedelta(minutes=2)
# The maximum difference between this server's clock and Azure's.
CLOCK_SKEW = timedelta(seconds=30)
# Azure retains only this many executions.
HISTORY_LENGTH = 100
MAX_PAGES = 50

_API_VERSION = {"api-version": "2024-03-01"}


class _Response(BaseModel):
    model_config = ConfigDict(defer_build=True)


class _Execution(_Response):
    name: str
    started: AwareDatetime | None = Field(default=None, validation_alias=AliasPath("properties", "startTime"))


class _Page(_Response):
    value: list[_Execution]
    next_link: str | None = Field(default=None, alias="nextLink")


class _Job(_Response):
    trigger: str = Field(validation_alias=AliasPath("properties", "configuration", "triggerType"))


async def start_job(azure: HttpClient, resource_id: str) -> JobRun:
    # No body: one could override the job's template, and so reach its secrets.
    response = await azure.post(f"{resource_id}/start", params=_API_VERSION)
    if response.status == 202:
        return JobRun(status="accepted")
    try:
        return JobRun(status="started", execution=response.parse(_Execution).name)
    except BackendError:  # The status code already confirms the start.
        return JobRun(status="started")


async def reconcile_start(
    azure: HttpClient, resource_id: str, attempted_at: datetime, now: datetime
) -> Outcome | None:
    """A start has no client id, so only its time identifies it. None leaves the decision to a person."""
    executions = await _list_executions(azure, resource_id)
    if executions is None:
        return None
    start_times = {execution.name: execution.started for execution in executions if execution.started}
    if any(execution.started is None for execution in executions):
        return None  # One is still starting.
    candidates = [
        name
        for name, started in start_times.items()
        if attempted_at - CLOCK_SKEW <= started <= attempted_at + MAX_START_DELAY
    ]

    if not candidates:
        is_history_truncated = len(start_times) >= HISTORY_LENGTH and min(start_times.values()) > attempted_at
        if is_history_truncated or now <= attempted_at + MAX_START_DELAY + CLOCK_SKEW:
            return None
        return Outcome.not_done()
    # Azure's times are whole seconds.
    earliest, latest = attempted_at.replace(microsecond=0), attempted_at + MAX_ATTRIBUTABLE_DELAY
    if len(candidates) > 1 or not earliest <= start_times[candidates[0]] <= latest:
        return None
    job = (await azure.get(resource_id, params=_API_VERSION)).parse(_Job)
    if job.trigger.lower() != "manual":
        return None  # Its schedule or an event may have started that one.
    return Outcome.done(JobRun(status="started", execution=candidates[0]))


async def _list_executions(azure: HttpClient, resource_id: str) -> list[_Execution] | None:
    """Return every execution, since Azure guarantees no order, or None beyond `MAX_PAGES` pages."""
    page = (await azure.get(f"{resource_id}/executions", params=_API_VERSION)).parse(_Page)
    executions = page.value
    for _ in range(MAX_PAGES):
        if not page.next_link:
            return executions
        page = (await azure.get(page.next_link)).parse(_Page)
        executions += page.value
    return None
