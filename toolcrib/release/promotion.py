"""Changes a toolbox's default version: promotion of a qualified version, and rollback."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from toolcrib.protocol.contract import Contract, get_controls
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.checks import CheckResult
from toolcrib.release.diff import join_lines
from toolcrib.release.evidence import Evidence, find_evidence_problems
from toolcrib.release.journal import Journal, LockError, PromotionRecord, ReleaseError, Snapshot
from toolcrib.release.plan import Plan, PlanError, Toolbox
from toolcrib.release.plan_loader import load_baseline
from toolcrib.release.qualify import read_live_contract, recheck_configuration, run_checks
from toolcrib.release.toolbox import FoundryError, ToolboxClient
from toolcrib.storage.store import StoreError
from toolcrib.text import format_timestamp

_LOST_RESPONSE_TIMEOUT_SECONDS = 10
_INITIAL_POLL_INTERVAL_SECONDS = 0.1
_MAX_POLL_INTERVAL_SECONDS = 5
_REQUIRED_CONSECUTIVE_MATCHES = 2


class DefaultVersionChangedError(ReleaseError):
    """Another actor changed the default version. That change is not overwritten."""


@dataclass(frozen=True)
class VersionManager:
    """Reads, verifies and changes the default version of one toolbox."""

    plan: Plan
    toolbox: Toolbox
    client: ToolboxClient
    journal: Journal
    report: Callable[[str], None]
    """Receives progress messages."""
    timeout_seconds: float
    """How long to wait for a change of the default version to propagate."""

    async def verify_default(self, *expected: str) -> str:
        """Return the default version, or raise `DefaultVersionChangedError` if it is not in `expected`."""
        default = await self.client.get_default_version()
        if default not in expected:
            raise DefaultVersionChangedError(
                f"Someone else has made version {default} the default. That change was not overwritten."
            )
        return default

    async def pin_default(self, version: str) -> None:
        """Set the current default `version` explicitly, because an unset default may follow new versions.

        A lost response raises `FoundryError`, since no read shows whether the default is pinned.
        """
        await self.journal.renew_lock()
        await self.verify_default(version)
        await self.client.set_default_version(version)
        await self.verify_default(version)

    async def switch_default(self, old_version: str, new_version: str) -> None:
        """Make `new_version` the default. Foundry has no conditional write, so this reads before and after.

        A `FoundryError` that is not a rejection means that the outcome of the update is unknown.
        """
        # The record is already stored, and a store outage must not block a rollback.
        with contextlib.suppress(StoreError):
            await self.journal.renew_lock()
        await self.verify_default(old_version, new_version)
        timeout_seconds = self.timeout_seconds
        update_error = None
        try:
            await self.client.set_default_version(new_version)
        except FoundryError as error:
            if error.is_rejection:
                raise
            update_error = error
            timeout_seconds = min(timeout_seconds, _LOST_RESPONSE_TIMEOUT_SECONDS)
            self.report("The outcome of the update is unknown. Reading the default version to find out.")
        async for _ in _poll_with_backoff(timeout_seconds):
            if await self.verify_default(old_version, new_version) == new_version:
                return
        raise update_error or ReleaseError(
            f"Foundry accepted version {new_version}, but still reports {old_version} as the default."
        )

    async def verify_configuration(self, snapshot: Snapshot, *, since: str) -> None:
        """Raise `ReleaseError` if the version's configuration differs from `snapshot`, taken at `since`."""
        if await self.client.compute_version_digest(snapshot.version) != snapshot.toolbox_digest:
            raise ReleaseError(
                f"A connection, policy or skill of version {snapshot.version} has changed since {since}."
            )

    async def verify_snapshot(self, snapshot: Snapshot, *, since: str) -> Contract:
        """Like `verify_configuration`, but also verify and return the contract of the version's server."""
        await self.verify_configuration(snapshot, since=since)
        contract = await self.read_contract(snapshot.version)
        if contract.digest != snapshot.contract_digest:
            raise ReleaseError(
                f"The server behind version {snapshot.version} has changed since {since}: its contract was "
                f"{snapshot.contract_digest} and is now {contract.digest}. A toolbox version freezes its "
                "configuration, not that server."
            )
        return contract

    async def read_contract(self, version: str) -> Contract:
        """Return the contract that `version` serves, or raise `ReleaseError` if it cannot be read."""
        try:
            return await read_live_contract(self.plan, self.toolbox.build_mcp_url(version))
        except McpClientError as error:
            raise ReleaseError(f"Cannot list the tools of version {version}: {error}") from None

    async def wait_for_propagation(self, snapshot: Snapshot) -> None:
        """Wait until the default endpoint serves the contract of `snapshot`, or raise `ReleaseError`."""
        timeout_seconds, version = self.timeout_seconds, snapshot.version
        self.report(f"Waiting up to {timeout_seconds:g} s for consumers to get version {version}.")
        async for _ in _poll_with_backoff(timeout_seconds):
            problem = await self._find_propagation_problem(snapshot)
            if problem is None:
                return
        raise ReleaseError(
            f"After {timeout_seconds:g} s consumers still do not get version {version}: {problem}"
        )

    async def _find_propagation_problem(self, snapshot: Snapshot) -> str | None:
        for _ in range(_REQUIRED_CONSECUTIVE_MATCHES):
            try:
                contract = await read_live_contract(self.plan, self.toolbox.build_mcp_url())
            except McpClientError as error:
                return str(error)
            if contract.digest != snapshot.contract_digest:
                return "their endpoint lists another contract."
        return None

    def require_checks(self, checks: Sequence[CheckResult], title: str) -> None:
        """Raise `ReleaseError` if any of `checks` is blocking. Otherwise report a summary under `title`."""
        if failures := [join_lines(f"{check.id}: {check.detail}") for check in checks if check.is_blocking]:
            raise ReleaseError("\n  ".join([f"{title} failed:", *failures]))
        passed_count = sum(check.status == "passed" for check in checks)
        lines = [f"{title}: {passed_count} passed."]
        for check in checks:
            if check.status != "passed":
                lines.append(join_lines(f"{check.id}: {check.status.replace('_', ' ')}"))
        self.report("\n  ".join(lines))


async def _poll_with_backoff(timeout_seconds: float) -> AsyncIterator[None]:
    """Yield immediately, then at doubling intervals, and a last time at the deadline."""
    deadline = time.monotonic() + timeout_seconds
    interval = _INITIAL_POLL_INTERVAL_SECONDS
    yield
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        await asyncio.sleep(min(interval, remaining_seconds))
        interval = min(interval * 2, _MAX_POLL_INTERVAL_SECONDS)
        yield


# Promotion


async def promote_version(
    manager: VersionManager, evidence: Evidence, *, allow_no_rollback: bool, dry_run: bool
) -> PromotionRecord | None:
    """Make the qualified version the default, or resume an interrupted promotion of it.

    The journal must hold the lock, except in a dry run, which calls no tool and changes nothing.
    `allow_no_rollback` accepts an old default whose server has changed or is unavailable. A failure after the
    switch is rolled back before it is raised. Returns None if the version is the default without a promotion.
    """
    _validate_evidence(manager.plan, evidence)
    old_version, new_version = manager.toolbox.expected_default, evidence.version
    snapshot = Snapshot(
        version=new_version, contract_digest=evidence.contract_digest, toolbox_digest=evidence.toolbox_digest
    )
    records = await manager.journal.list_records()
    record = _find_resumable_promotion(records, old_version, snapshot, evidence)
    default = await manager.client.get_default_version()
    is_switched = default == new_version

    if is_switched and record is None:
        completed_record = _find_completed_promotion(records, new_version)
        if completed_record or old_version == new_version:
            await manager.verify_snapshot(snapshot, since="qualification")
            manager.report(f"Version {new_version} is already the default, and matches its evidence.")
            return completed_record
    if default != old_version and not (record and is_switched):
        hint = " Run `toolcrib rollback` to close the interrupted promotion." if record else ""
        raise ReleaseError(
            f"The default is version {default}, and the plan expects {old_version}. "
            f"Nothing was changed.{hint}"
        )

    if default == old_version:
        await manager.verify_snapshot(snapshot, since="qualification")
    if record:
        manager.report(f"Resuming the interrupted promotion of version {new_version}.")
    else:
        record = PromotionRecord(
            number=records[0].number + 1 if records else 1,
            old=await _get_rollback_snapshot(manager, records, allow_no_rollback=allow_no_rollback),
            new=snapshot,
            plan_digest=evidence.plan_digest,
            qualified_at=evidence.created_at,
        )
    if default == old_version:
        checks = await recheck_configuration(manager.plan)
        manager.require_checks(checks, f"The contract and approval checks of version {new_version}")
    if dry_run:
        manager.report(
            f"Would run the canary checks, and switch from version {old_version} to {new_version}."
        )
        return record
    if default == old_version:
        await _run_canary_checks(manager, new_version, "Before the switch")
        _validate_evidence(manager.plan, evidence)  # It may have expired during the checks.
        await manager.verify_default(old_version)

    await manager.journal.append_step(record, "promoting")
    await _switch_and_verify(manager, record, is_switched=is_switched)
    try:
        await manager.journal.append_step(record, "promoted")
    except (StoreError, LockError) as error:
        raise ReleaseError(
            f"Version {new_version} is the default and is verified, but its record was not updated: {error} "
            "Run this command again."
        ) from None
    manager.report(
        f"Promoted version {new_version}. To restore version {old_version}, run `toolcrib rollback`."
    )
    manager.report("Record its contract as the next release's baseline with `toolcrib accept`.")
    return record


def _validate_evidence(plan: Plan, evidence: Evidence) -> None:
    expires_at = min(evidence.expires_at, evidence.created_at + timedelta(hours=plan.evidence_hours))
    if not evidence.passed:
        blocking_ids = ", ".join(check.id for check in evidence.checks if check.is_blocking)
        detail = f" ({blocking_ids})" if blocking_ids else ""
        reason = f"The evidence is from a qualification that failed{detail}."
    elif datetime.now(UTC) >= expires_at:
        reason = f"The evidence expired at {format_timestamp(expires_at.timestamp())}."
    elif evidence.version != plan.version:
        reason = f"The evidence is for version {evidence.version}, and the plan promotes {plan.version}."
    elif evidence.endpoint != plan.url or not (evidence.toolbox_digest and evidence.contract_digest):
        reason = "The evidence is not for this toolbox."
    elif evidence.plan_digest != plan.digest:
        reason = "The plan, or a variable in it, has changed since qualification."
    elif problems := list(find_evidence_problems(plan, evidence)):
        reason = f"The evidence does not satisfy the plan: {'; '.join(problems[:10])}."
    else:
        return
    raise ReleaseError(f"{join_lines(reason)} Nothing was changed. Run `toolcrib qualify` again.")


def _find_resumable_promotion(
    records: list[PromotionRecord], old_version: str, snapshot: Snapshot, evidence: Evidence
) -> PromotionRecord | None:
    """Return the interrupted promotion of `snapshot`, if any. Raise if `records` forbid promoting it."""
    for record in records:
        if record.state == "promoting" and record.old.version == old_version and record.new == snapshot:
            return record
        if record.is_unfinished:
            raise ReleaseError(f"{record.format_recovery_hint()} This plan and evidence cannot finish it.")
        was_rolled_back = record.state == "rolled_back" and record.new.version == snapshot.version
        if was_rolled_back and evidence.created_at <= record.qualified_at:
            raise ReleaseError(
                f"Version {snapshot.version} was rolled back after this evidence was created. "
                "Qualify it again."
            )
    return None


def _find_completed_promotion(records: list[PromotionRecord], version: str) -> PromotionRecord | None:
    for record in records:
        if record.state == "promoted" and record.new.version == version:
            return record
    return None


async def _get_rollback_snapshot(
    manager: VersionManager, records: list[PromotionRecord], *, allow_no_rollback: bool
) -> Snapshot:
    """Snapshot the old default, after checking that the candidate was not deployed over its server."""
    version = manager.toolbox.expected_default
    previous_record = _find_completed_promotion(records, version)
    try:
        toolbox_digest = await manager.client.compute_version_digest(version)
        contract = await manager.read_contract(version)
        is_unchanged = previous_record and previous_record.new.contract_digest == contract.digest
        if not is_unchanged and (tool_names := _find_changed_tools(load_baseline(manager.plan), contract)):
            raise ReleaseError(
                f"The server behind version {version} no longer matches the plan's baseline (see "
                f"{', '.join(tool_names[:5])}). Was the candidate deployed over it?"
            )
    except (ReleaseError, FoundryError) as error:
        if not allow_no_rollback:
            raise ReleaseError(
                f"{error}\nA rollback could not restore version {version}, so nothing was changed. "
                "Restore its server, or promote with --no-way-back."
            ) from None
        manager.report(f"A rollback will not be able to verify version {version}. {error}")
        return Snapshot(version=version)
    return Snapshot(version=version, contract_digest=contract.digest, toolbox_digest=toolbox_digest)


def _find_changed_tools(baseline: Contract, contract: Contract) -> list[str]:
    """Return the names of the tools that differ in a field that a toolbox always forwards."""
    expected, actual = (
        {name: (tool.get("description"), tool.get("inputSchema")) for name, tool in tools.items()}
        for tools in (baseline.tools, contract.tools)
    )
    names = set(actual)
    has_tool_search = any(get_controls(tool).get("catalog") for tool in baseline.tools.values())
    if not has_tool_search:  # With tool search, the baseline has tools that are not listed.
        names.update(expected)
    return sorted(name for name in names if expected.get(name) != actual.get(name))


async def _run_canary_checks(manager: VersionManager, version: str | None, phase: str) -> None:
    plan = manager.plan
    canaries = [
        consumer
        for consumer in plan.consumers
        if consumer.canary and consumer.follows in ("default", plan.version)
    ]
    checks = await run_checks(plan, manager.toolbox.build_mcp_url(version), consumers=canaries)
    if canaries:
        title = f"the canary checks ({', '.join(consumer.name for consumer in canaries)})"
    else:
        title = "the tool list checks (the plan has no canary)"
    manager.require_checks(checks, f"{phase}, {title}")


async def _switch_and_verify(manager: VersionManager, record: PromotionRecord, *, is_switched: bool) -> None:
    old_version, new_version = record.old.version, record.new.version
    try:
        if not is_switched:
            await manager.switch_default(old_version, new_version)
            is_switched = True
        manager.report(f"The default is version {new_version}.")
        await manager.verify_configuration(record.new, since="qualification")
        await manager.wait_for_propagation(record.new)
        await _run_canary_checks(manager, None, "After the switch")
        await manager.verify_default(new_version)
    except LockError:
        raise
    except DefaultVersionChangedError as error:
        await manager.journal.append_step(record, "abandoned", str(error))
        raise
    except Exception as error:  # After any failure, consumers must not stay on an unverified version.
        reason = str(error) or repr(error)
        was_rejected = not is_switched and isinstance(error, FoundryError) and error.is_rejection
        if was_rejected and await _is_default(manager, old_version):
            await manager.journal.append_step(record, "abandoned", reason)
            raise ReleaseError(f"{reason} The default is still version {old_version}.") from None
        await _undo_failed_promotion(manager, record, reason)
        raise ReleaseError(f"{reason}\nIt was rolled back: the default is version {old_version}.") from None


async def _is_default(manager: VersionManager, version: str) -> bool:
    try:
        return await manager.client.get_default_version() == version
    except FoundryError:
        return False


# Rollback


async def roll_back_promotion(
    manager: VersionManager, *, from_version: str | None, force: bool, dry_run: bool
) -> PromotionRecord:
    """Undo the promotion of `from_version`, or else the last one. A repeat only verifies the old version.

    The journal must hold the lock, except in a dry run, which calls no tool and changes nothing.
    `force` restores an old version that fails verification, and then still raises `ReleaseError`.
    """
    record = await _find_promotion_to_undo(manager, from_version)
    old_version, new_version = record.old.version, record.new.version
    try:
        default = await manager.verify_default(old_version, new_version)
    except DefaultVersionChangedError as error:
        if record.is_unfinished and not dry_run:
            await manager.journal.append_step(record, "abandoned", str(error))
        raise DefaultVersionChangedError(
            f"The recorded promotion was from version {old_version} to {new_version}. {error}"
        ) from None
    _report_pinned_consumers(manager, new_version)

    # Verify first, so that no consumer is routed to a server that is unavailable or has changed.
    verification_error = None
    try:
        await _verify_rollback_target(manager, record, run_controls=not dry_run)
    except (ReleaseError, FoundryError) as error:
        verification_error = error
        if default == new_version and not force:
            raise ReleaseError(
                f"{error}\nVersion {old_version} failed verification, so the default is still version "
                f"{new_version}. Restore its server and connections and run this command again, or switch "
                "anyway with --force."
            ) from None

    if dry_run:
        manager.report(
            f"Would run the critical controls and make version {old_version} the default, "
            f"which is now {default}."
        )
    else:
        if default == new_version or record.state != "rolled_back":
            is_forced = verification_error and default == new_version
            await _restore_default(manager, record, "Forced." if is_forced else "")
        if not verification_error:
            await _wait_for_rollback(manager, record)
    if verification_error:
        verb = "would be" if dry_run else "is"
        raise ReleaseError(f"{verification_error}\nVersion {old_version} {verb} the default, but unverified.")
    return record


async def _undo_failed_promotion(manager: VersionManager, record: PromotionRecord, reason: str) -> None:
    """Restore the old default first and verify it afterwards, since it was serving until the switch."""
    manager.report(f"The promotion failed. Rolling back to version {record.old.version}.")
    try:
        await _restore_default(manager, record, reason)
        _report_pinned_consumers(manager, record.new.version)
        await _verify_rollback_target(manager, record, run_controls=True)
        await _wait_for_rollback(manager, record)
    except (ReleaseError, FoundryError, StoreError, PlanError) as error:
        raise ReleaseError(
            f"{reason}\nThe automatic rollback did not finish: {error}\n"
            f"Consumers may not be on version {record.old.version}. Run `toolcrib rollback`."
        ) from None


async def _find_promotion_to_undo(manager: VersionManager, from_version: str | None) -> PromotionRecord:
    for record in await manager.journal.list_records():
        if record.state != "abandoned" and from_version in (None, record.new.version):
            return record
        if record.is_unfinished:
            raise ReleaseError(record.format_recovery_hint())
    subject = f"version {from_version}" if from_version else manager.toolbox.name
    raise ReleaseError(f"No promotion of {subject} is recorded. Pass the --state that `promote` used.")


async def _restore_default(manager: VersionManager, record: PromotionRecord, note: str) -> None:
    with contextlib.suppress(StoreError):  # An outage must not block the switch; the last step reports it.
        await manager.journal.append_step(record, "rolling_back", note)
    await manager.switch_default(record.new.version, record.old.version)
    manager.report(f"The default is version {record.old.version} again.")
    await manager.journal.append_step(record, "rolled_back")


async def _verify_rollback_target(
    manager: VersionManager, record: PromotionRecord, *, run_controls: bool
) -> None:
    version = record.old.version
    if record.old.contract_digest is None:
        raise ReleaseError(
            f"The server behind version {version} had already changed, or was unavailable, when version "
            f"{record.new.version} was promoted with --no-way-back."
        )
    contract = await manager.verify_snapshot(record.old, since="the promotion")
    manager.report(f"Version {version} is unchanged: {contract.digest}.")
    if not run_controls:
        return
    # The plan belongs to the newer version, so it may have controls for tools that the old one lacks.
    controls = [
        control for control in manager.plan.controls if control.critical and control.tool in contract.tools
    ]
    if not controls:
        manager.report(f"The plan has no critical control for the tools of version {version}, so none ran.")
        return
    plan = manager.plan.model_copy(update={"controls": controls})
    checks = await run_checks(plan, manager.toolbox.build_mcp_url(version), critical_only=True)
    manager.require_checks(checks, f"The critical checks of version {version}")


async def _wait_for_rollback(manager: VersionManager, record: PromotionRecord) -> None:
    await manager.wait_for_propagation(record.old)
    await manager.verify_default(record.old.version)
    manager.report(f"Consumers that follow the default get version {record.old.version}.")


def _report_pinned_consumers(manager: VersionManager, version: str) -> None:
    if names := [consumer.name for consumer in manager.plan.consumers if consumer.follows == version]:
        manager.report(f"Pinned to version {version}, so not affected by a rollback: {', '.join(names)}.")
    else:
        manager.report(f"No consumer in the plan is pinned to version {version}.")
