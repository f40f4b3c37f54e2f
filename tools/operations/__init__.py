"""Runbooks, service health, change windows and job restarts, as operations.toml describes them."""

import asyncio
from datetime import timedelta
from pathlib import Path
from typing import Annotated

from pydantic import Field

from toolcrib import Approval, Attempt, Injected, Outcome, Suite, ToolError
from tools.data_files import build_configuration_error
from tools.operations import command_job, container_job, health
from tools.operations.backends import Now, ResourceManager, SearchService
from tools.operations.config import MAX_JOB_SECONDS, Config
from tools.operations.models import (
    ChangeWindow,
    EnvironmentName,
    JobId,
    JobRun,
    RunbookMatch,
    RunbookMatches,
    ServiceName,
    ServiceStatus,
)
from tools.operations.runbook_directory import RunbookDirectory, open_runbook_directory
from tools.operations.runbook_search import RunbookSearch

suite = Suite("operations")

EXCERPT_LENGTH = 2000
SAMPLE_NOTICE = "This is a sample environment, not a real one."
STATUS_BOARD_URI = "ui://operations/status-board.html"


async def open_runbook_library(config: Config, service: SearchService) -> RunbookDirectory | RunbookSearch:
    if config.runbooks is None:
        raise build_configuration_error(
            'The operations file has no runbooks. Add [runbooks] with folder = "PATH".'
        )
    if config.runbooks.azure_search and service:
        return RunbookSearch(service, config.runbooks.azure_search)
    # The first call reads every file.
    return await asyncio.to_thread(open_runbook_directory, config.directory / (config.runbooks.folder or ""))


Library = Annotated[RunbookDirectory | RunbookSearch, Injected(open_runbook_library)]


@suite.tool(effect="read")
async def search_runbooks(
    query: Annotated[str, Field(min_length=1, max_length=2000)],
    library: Library,
    limit: Annotated[int, Field(ge=1, le=10)] = 3,
) -> RunbookMatches:
    """Find the runbooks for an alert or a symptom. Do this before changing anything.

    Args:
        query: An alert's name, an error message or a few keywords.
        limit: The most runbooks to return.
    """
    matches = [
        RunbookMatch(
            uri=match.uri,
            title=match.title,
            text=match.text[:EXCERPT_LENGTH],
            complete=len(match.text) <= EXCERPT_LENGTH,
        )
        for match in await library.search(query, limit)
    ]
    return RunbookMatches(runbooks=matches, unreadable=[*library.unreadable[:10]])


@suite.resource("runbooks://{id}", title="Runbook", mime_type="text/markdown")
async def runbook(id: str, library: Library) -> str:
    """One runbook in full. search_runbooks gives its URI."""
    match = await library.get(id)
    if match is None:
        raise ToolError("NOT_FOUND", "There is no such runbook.", hint="Look it up with search_runbooks.")
    return match.text


# A key may have 1,024 characters, capitals and "=", which are valid in a URI's path but not in its host.
@suite.resource("runbooks://index/{key}", title="Runbook in a search index", mime_type="text/markdown")
async def indexed_runbook(key: str, library: Library) -> str:
    """One runbook in full, from Azure AI Search. search_runbooks gives its URI."""
    return await runbook(key, library)


@suite.tool(effect="read", meta={"ui": {"resourceUri": STATUS_BOARD_URI}})
async def get_service_status(
    service: ServiceName, config: Config, azure: ResourceManager, now: Now
) -> ServiceStatus:
    """Check whether one service is working now."""
    service_config = config.get_service(service)
    if service_config.resource_id:
        status, detail = await health.get_resource_health(azure, service_config.resource_id)
    elif service_config.own_path:
        status, detail = await health.probe_this_app(service_config.own_path)
    else:
        status, detail = await health.probe_url(service_config.health_url or "")
    return ServiceStatus(service=service, status=status, detail=detail, checked_at=now)


@suite.resource(STATUS_BOARD_URI, title="Status board", mime_type="text/html;profile=mcp-app")
def status_board() -> str:
    """The page on which a client with MCP Apps shows the answer of get_service_status."""
    return Path(__file__).with_name("status_board.html").read_text(encoding="utf-8")


@suite.tool(effect="read")
async def get_change_window(environment: EnvironmentName, config: Config, now: Now) -> ChangeWindow:
    """Tell whether an environment may be changed now, when it next may, and which jobs can be restarted."""
    environment_config = config.get_environment(environment)
    schedule = environment_config.schedule
    is_open = schedule.is_open(now)
    closes_at, next_opens_at = None, schedule.find_next_transition(now)
    if is_open and next_opens_at:
        closes_at, next_opens_at = next_opens_at, schedule.find_next_transition(next_opens_at)
    return ChangeWindow(
        environment=environment,
        time_zone=environment_config.time_zone.key,
        now=now.astimezone(environment_config.time_zone),
        is_open=is_open,
        closes_at=closes_at,
        next_opens_at=next_opens_at,
        restartable_jobs=[*environment_config.jobs] if environment_config.allow_restarts else [],
        notice=SAMPLE_NOTICE if environment_config.sample else None,
    )


def add_sample_notice(message: str, environment: str, config: Config) -> str:
    return f"{message} {SAMPLE_NOTICE}" if config.get_environment(environment).sample else message


# Checks run before anyone is asked to approve, and again on the approved call.
async def check_restarts_allowed(environment: str, config: Config) -> None:
    if not config.get_environment(environment).allow_restarts:
        message = add_sample_notice(
            f"Jobs in {environment} may not be restarted from here.", environment, config
        )
        hint = "Do not retry. Tell the user that a person must do this."
        raise ToolError("FORBIDDEN", message, hint=hint)


async def check_job_exists(environment: str, job_id: str, config: Config) -> None:
    config.get_job(environment, job_id)


async def check_window_open(environment: str, config: Config, now: Now) -> None:
    schedule = config.get_environment(environment).schedule
    if not schedule.is_open(now):
        opens_at = schedule.find_next_transition(now)
        hint = (
            f"It opens at {opens_at.isoformat()}. Ask again then." if opens_at else "It has no opening times."
        )
        message = add_sample_notice(f"The change window of {environment} is closed.", environment, config)
        raise ToolError("PRECONDITION_FAILED", message, hint=hint)


async def reconcile_restart(
    environment: str, job_id: str, attempt: Attempt, config: Config, azure: ResourceManager, now: Now
) -> Outcome | None:
    job = config.get_job(environment, job_id)
    if job.resource_id is None:
        return None  # A command leaves no record to query, so a person must settle the outcome.
    return await container_job.reconcile_start(azure, job.resource_id, attempt.started_at, now)


@suite.tool(
    effect="write",
    same_action=["environment", "job_id"],
    # A job may need another restart in the same incident, and each one needs its own approval.
    duplicate_window=timedelta(minutes=10),
    roles=["operations.write"],
    approval=Approval(role="operations.approve"),
    checks=[check_restarts_allowed, check_job_exists, check_window_open],
    reconcile=reconcile_restart,
    # A command can outlast any call, and the host may stop an instance whose invocations have returned.
    background=True,
    timeout=MAX_JOB_SECONDS + 30,
)
async def restart_job(
    environment: EnvironmentName,
    job_id: JobId,
    reason: Annotated[str, Field(min_length=1, max_length=1000)],
    config: Config,
    azure: ResourceManager,
    attempt: Attempt,
    now: Now,
) -> JobRun:
    """Start a new run of a job, once a person has approved. It does not stop a run that is still going.

    Args:
        reason: Why this is needed, for the person who approves.
    """
    # The checks ran on submission. The window or the file may have changed while the task was queued.
    await check_restarts_allowed(environment, config)
    await check_window_open(environment, config, now)
    job = config.get_job(environment, job_id)
    if job.resource_id:
        return await container_job.start_job(azure, job.resource_id)
    return await command_job.run_job(job, config.directory, attempt.id)


@suite.prompt(title="Triage an incident")
async def incident_triage(
    symptom: Annotated[str, Field(min_length=1, max_length=2000)], environment: EnvironmentName | None = None
) -> str:
    """Work from a symptom to a runbook, the facts and a proposed fix.

    Args:
        symptom: The alert, or what people see.
    """
    quoted = "\n".join(f"> {line}" for line in symptom.splitlines())
    return (
        f"Help me triage an incident{f' in {environment}' if environment else ''}. The report says:\n\n"
        f"{quoted}\n\n"
        "1. Find the runbook with search_runbooks, and read all of it.\n"
        "2. Check the services involved with get_service_status. Say what you could not check.\n"
        "3. Tell me the impact, the likely cause and the evidence for it.\n"
        "4. If the runbook calls for a restart, look at get_change_window, then ask with restart_job. "
        "Give me the approval link, and repeat the same call once it is approved. "
        "Then follow the run with get_task.\n"
        "5. If an outcome is unknown, stop and tell me. Do not try another way."
    )


def find_sample_data(config: Config) -> list[str]:
    """Return a finding for `toolcrib doctor` for each use of sample data."""
    findings = []
    for name, environment in config.environments.items():
        if environment.sample:
            findings.append(f"{name} is a sample environment. Describe your own, without `sample = true`.")
        for job_id, job in environment.jobs.items():
            if any(part.endswith("sample_job.py") for part in job.command or ()):
                findings.append(f"{job_id} in {name} runs sample_job.py, which restarts nothing. Replace it.")
    if config.runbooks and config.runbooks.folder:
        sample_count = open_runbook_directory(config.directory / config.runbooks.folder).count_samples()
        if sample_count:
            findings.append(f"Runbooks that are sample text: {sample_count}. Replace them with your own.")
    return findings
