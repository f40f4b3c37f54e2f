"""One qualification run: the checks of a candidate, in order."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from toolcrib.protocol.contract import Contract
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.checks import CheckResult, skip_checks
from toolcrib.release.diff import Change, matches_pattern
from toolcrib.release.plan import Control, ControlKind, Credential, Plan, Scenario, Toolbox
from toolcrib.release.qualify import drift
from toolcrib.release.qualify.controls import run_control
from toolcrib.release.qualify.disclosure import check_responses, check_traces
from toolcrib.release.qualify.listing import check_list, check_stability
from toolcrib.release.qualify.probe import Probe, open_probe
from toolcrib.release.qualify.scenarios import Samples, run_scenario
from toolcrib.release.redaction import CredentialMasker


@dataclass
class QualificationRun:
    """Runs `controls` and `scenarios` against one endpoint, and collects the results."""

    plan: Plan
    controls: Sequence[Control]
    scenarios: Sequence[Scenario]
    is_full_plan: bool = True
    """A partial run does not report the checks that it omits."""
    baseline: Contract | None = None
    on_check: Callable[[CheckResult], None] = lambda check: None

    checks: list[CheckResult] = field(default_factory=list)
    measures: dict[str, float | None] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    contract: Contract | None = None
    masker: CredentialMasker = field(default_factory=CredentialMasker)
    toolbox_entry: dict[str, Any] | None = None
    """The server's entry in the toolbox version."""

    def add_checks(self, *checks: CheckResult) -> None:
        """Record `checks` with secrets redacted, marking those that the plan requires."""
        sanitize = self.masker.sanitize_text
        for check in checks:
            is_required = any(matches_pattern(pattern, check.id) for pattern in self.plan.require)
            recorded = replace(
                check,
                id=sanitize(check.id),
                detail=sanitize(check.detail),
                required=check.required or is_required,
                tools=[sanitize(name) for name in check.tools],
            )
            self.checks.append(recorded)
            self.on_check(recorded)

    async def check_toolbox_version(self, toolbox: Toolbox) -> str | None:
        """Set `toolbox_entry`, and return the version's digest if it can be read."""
        from toolcrib.release.toolbox import FoundryError, open_toolbox

        try:
            async with open_toolbox(toolbox) as client:
                digest = await client.compute_version_digest(toolbox.version)
                entries = (await client.get_version(toolbox.version)).get("tools") or []
        except FoundryError as error:
            self.add_checks(CheckResult("toolbox/version", "failed", str(error)))
            return None
        for entry in entries:
            if entry.get("server_label") == toolbox.server_label:
                self.toolbox_entry = entry
                self.add_checks(CheckResult("toolbox/version", "passed", digest))
                return digest
        detail = f"Version {toolbox.version} has no server with the label {toolbox.server_label}."
        self.add_checks(CheckResult("toolbox/version", "failed", detail))
        return digest

    async def check_endpoint(self, url: str) -> None:
        """Run every check that sends MCP requests to `url`."""
        async with open_probe(self.plan, url, self._list_credentials()) as probe:
            self.masker = probe.masker
            if await self._check_listing(probe):
                await self._check_calls(probe)
                return
        check_ids = [step.check_id for steps in (self.controls, self.scenarios) for step in steps]
        self.add_checks(*skip_checks("There is no list of tools to call.", *check_ids))

    def _list_credentials(self) -> list[Credential]:
        plan = self.plan
        identities = [control.identity for control in self.controls]
        identities += [plan.get_scenario_identity(scenario) for scenario in self.scenarios]
        if self.baseline and plan.toolbox and plan.toolbox.server_identity:
            identities.append(plan.toolbox.server_identity)
        credentials = [credential for name in identities for credential in plan.list_credentials(name)]
        if plan.model and any(scenario.prompt for scenario in self.scenarios):
            credentials.append(plan.model.credential)
        return credentials

    async def _check_listing(self, probe: Probe) -> bool:
        """Return whether there are tools to call."""
        handshake = await probe.get_session().open()
        if not handshake.is_success:
            self.add_checks(CheckResult("connect/initialize", "failed", handshake.explanation))
            return False
        self.add_checks(CheckResult("connect/initialize", "passed"))
        try:
            tools = await probe.list_tools()
        except McpClientError as error:
            self.add_checks(CheckResult("list/complete", "failed", str(error)))
            return False
        self.add_checks(CheckResult("list/complete", "passed", f"{len(tools)} tools."))
        for tool in tools:
            if isinstance(tool.get("name"), str):
                probe.tools[probe.remove_prefix(tool["name"])] = tool
        self.add_checks(*check_list(probe, tools))
        try:
            self.contract = await probe.read_contract(tools)
        except McpClientError as error:
            self.add_checks(CheckResult("list/contract", "failed", str(error)))
        if self.baseline and self.contract:
            await self._check_contract(probe, self.baseline, self.contract)
        elif self.baseline:
            self.add_checks(CheckResult("diff/declared", "not_checked", "There is no contract to compare."))
        return True

    async def _check_contract(self, probe: Probe, baseline: Contract, listed: Contract) -> None:
        toolbox, entry = self.plan.toolbox, self.toolbox_entry
        live = listed
        if toolbox and toolbox.server_identity and entry is not None:
            try:
                live = await drift.add_server_contract(probe, entry, listed)
                self.add_checks(CheckResult("toolbox/server", "passed"))
            except McpClientError as error:
                self.add_checks(CheckResult("toolbox/server", "failed", str(error)))
        self.changes, checks = drift.check_drift(self.plan, baseline, live)
        self.add_checks(*checks)
        if entry is not None:
            self.add_checks(drift.check_approval_lists(probe, entry, live, baseline))
        if toolbox and toolbox.expected_default != toolbox.version:
            self.add_checks(await drift.check_against_default(self.plan, toolbox, listed))

    async def _check_calls(self, probe: Probe) -> None:
        for control in self.controls:
            self.add_checks(await run_control(probe, control))
        if self.is_full_plan:
            used_kinds = {control.kind for control in self.controls}
            check_ids = [f"control/{kind}/none" for kind in get_args(ControlKind) if kind not in used_kinds]
            self.add_checks(*skip_checks("The plan has no control of this kind.", *check_ids))
        samples: Samples = {}
        for scenario in self.scenarios:
            self.add_checks(await run_scenario(probe, scenario, samples))
        if self.contract:
            self.add_checks(await check_stability(probe, self.contract))
        responses_check = check_responses(probe)
        if self.is_full_plan or responses_check.status != "not_checked":
            self.add_checks(responses_check)
        if self.is_full_plan:
            traces_check, samples["trace_completeness"] = await check_traces(probe)
            self.add_checks(traces_check)
        self._check_thresholds(probe, samples)

    def _check_thresholds(self, probe: Probe, samples: Samples) -> None:
        latencies = sorted(
            call.response.elapsed_seconds
            for call in probe.calls
            if call.counts_for_latency and call.response.result
        )
        for name, threshold in self.plan.thresholds:
            check_id = f"measure/{name}"
            if name == "p95_latency_ms" and latencies:
                value = latencies[math.ceil(len(latencies) * 0.95) - 1] * 1000
                is_met = value <= threshold
                detail = f"{value:.0f} ms over {len(latencies)} calls; at most {threshold:g}."
            elif outcomes := samples.get(name):
                value = sum(outcomes) / len(outcomes)
                is_met = value >= threshold
                detail = f"{sum(outcomes)} of {len(outcomes)}; at least {threshold * 100:g}%."
            else:
                self.measures[name] = None
                if self.is_full_plan:
                    self.add_checks(CheckResult(check_id, "not_checked", "Nothing in the run measures it."))
                continue
            self.measures[name] = round(value, 4)
            self.add_checks(CheckResult(check_id, "passed" if is_met else "failed", detail))
