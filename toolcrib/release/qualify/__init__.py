"""Qualify a release candidate by calling it as an MCP client.

The checks are imported on first use, since some release commands import this package and run none.
A missing credential or baseline raises `PlanError` before any tool is called.
"""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING

from toolcrib.protocol.contract import Contract
from toolcrib.release.checks import CheckResult
from toolcrib.release.diff import matches_pattern
from toolcrib.release.evidence import ChangeRecord, ConsumerRecord, Evidence
from toolcrib.release.plan import Consumer, Plan
from toolcrib.release.plan_loader import load_baseline, validate_baseline_path

if TYPE_CHECKING:
    from toolcrib.release.qualify.run import QualificationRun


async def read_live_contract(plan: Plan, url: str) -> Contract:
    """Return what `url` lists for the default identity, or raise `McpClientError`.

    The toolbox prefix is removed, so a version's pinned and default endpoints have the same digest, which
    evidence stores as `contract_digest`.
    """
    from toolcrib.release.qualify.probe import open_probe

    async with open_probe(plan, url) as probe:
        return await probe.read_contract()


async def run_checks(
    plan: Plan, url: str, *, consumers: Sequence[Consumer] | None = None, critical_only: bool = False
) -> list[CheckResult]:
    """Check the connection and the list at `url`, then run controls and scenarios, but compare no baseline.

    `consumers` selects their scenarios and their identities' controls that do not write, and `critical_only`
    the critical controls. A failure of the endpoint is a failed check, not an exception.
    """
    from toolcrib.release.qualify.run import QualificationRun

    controls, scenarios = plan.controls, plan.scenarios
    if consumers is not None:
        names = {consumer.name for consumer in consumers}
        identities = {consumer.identity for consumer in consumers}
        controls = [
            control for control in controls if control.identity in identities and not control.is_write
        ]
        scenarios = [scenario for scenario in scenarios if scenario.consumer in names]
    if critical_only:
        controls = [control for control in controls if control.critical]
        scenarios = []
    run = QualificationRun(plan, controls, scenarios, is_full_plan=consumers is None and not critical_only)
    await run.check_endpoint(url)
    return run.checks


async def recheck_configuration(plan: Plan) -> list[CheckResult]:
    """Repeat the checks of a toolbox version that call no tool: its list, drift and approval lists."""
    from toolcrib.release.qualify.run import QualificationRun

    assert plan.toolbox
    run = QualificationRun(plan, [], [], is_full_plan=False, baseline=load_baseline(plan))
    await run.check_toolbox_version(plan.toolbox)
    await run.check_endpoint(plan.url)
    return run.checks


async def qualify(plan: Plan, on_check: Callable[[CheckResult], None] = lambda check: None) -> Evidence:
    """Run the whole plan against its candidate, passing each result to `on_check` as soon as it is known."""
    from toolcrib.release.qualify.run import QualificationRun

    validate_baseline_path(plan.resolve_path(plan.baseline))
    baseline = load_baseline(plan)
    started_at = datetime.now(UTC).replace(microsecond=0)
    run = QualificationRun(plan, plan.controls, plan.scenarios, baseline=baseline, on_check=on_check)
    toolbox_digest, rollback_target = None, plan.rollback_target
    if plan.toolbox:
        # Read first: if the version changes during the run, promotion rejects the evidence.
        toolbox_digest = await run.check_toolbox_version(plan.toolbox)
        rollback_target = rollback_target or plan.toolbox.expected_default
    await run.check_endpoint(plan.url)
    for pattern in plan.require:
        if not any(matches_pattern(pattern, check.id) for check in run.checks):
            detail = "No check of this run has such an id."
            run.add_checks(CheckResult(f"require/{pattern}", "not_checked", detail, required=True))
    sanitize = run.masker.sanitize_text
    return Evidence(
        verdict="failed" if any(check.is_blocking for check in run.checks) else "passed",
        version=plan.version,
        endpoint=sanitize(plan.url),
        owner=sanitize(plan.owner),
        rollback_target=rollback_target,
        contract_digest=run.contract.digest if run.contract else None,
        plan_digest=plan.digest,
        toolbox_digest=toolbox_digest,
        baseline_digest=baseline.digest,
        created_at=started_at,
        expires_at=started_at + timedelta(hours=plan.evidence_hours),
        checks=run.checks,
        measures=run.measures,
        changes=[
            ChangeRecord(
                id=sanitize(change.id),
                level=change.level,
                subject=sanitize(change.subject),
                message=sanitize(change.message),
                reason=change.reason and sanitize(change.reason),
            )
            for change in run.changes
        ],
        consumers=_build_consumer_records(run),
    )


def _build_consumer_records(run: QualificationRun) -> list[ConsumerRecord]:
    affected_tools = {change.subject for change in run.changes}
    affected_tools.update(tool for check in run.checks if check.status == "failed" for tool in check.tools)
    return [
        ConsumerRecord(
            name=run.masker.sanitize_text(consumer.name),
            follows=consumer.follows,
            affected=consumer.follows in ("default", run.plan.version),
            sensitive_tools=[tool for tool in consumer.sensitive_tools if tool in affected_tools],
        )
        for consumer in run.plan.consumers
    ]
