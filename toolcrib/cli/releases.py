"""`toolcrib candidate`, `toolcrib promote` and `toolcrib rollback`."""

import argparse
import contextlib
import math
import os
import platform
import sys
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from toolcrib.cli.output import CommandError, UsageError, escape_output, print_json, print_text
from toolcrib.cli.store import add_store_arguments, get_operator_name, open_app_store
from toolcrib.storage.store import Store

if TYPE_CHECKING:
    from toolcrib.release.plan import Plan
    from toolcrib.release.promotion import VersionManager

type _Handler = Callable[[argparse.Namespace], dict[str, object]]

_MAX_WAIT_SECONDS = 3600


def _add_common_arguments(parser: argparse.ArgumentParser, handler: _Handler) -> None:
    parser.set_defaults(run=partial(_run_handler, handler))
    add = parser.add_argument
    add("plan", type=Path, metavar="PLAN", help="a release plan with a `toolbox`")
    add("--dry-run", action="store_true", help="read and report; change nothing and call no tool")
    add(
        "--wait",
        type=_parse_seconds,
        default=120,
        metavar="SECONDS",
        help="propagation timeout (default: 120)",
    )
    add("--break-lock", action="store_true", help="take over the lock of a command that crashed")
    add_store_arguments(parser)


def _run_handler(handler: _Handler, arguments: argparse.Namespace) -> int:
    output = handler(arguments)
    if arguments.json:
        print_json(output)
    return 0


def add_candidate_arguments(parser: argparse.ArgumentParser) -> None:
    from toolcrib.cli.contracts import add_key_argument

    _add_common_arguments(parser, _run_candidate)
    add = parser.add_argument
    add("url", metavar="URL", help="the MCP endpoint of the new server")
    add("--connection", metavar="NAME", help="the project connection with which Foundry authenticates to it")
    add("--contract", metavar="SOURCE", help="its contract, for the tools' effects (default: read from URL)")
    add_key_argument(parser)


def _run_candidate(arguments: argparse.Namespace) -> dict[str, object]:
    from pydantic import TypeAdapter, ValidationError

    from toolcrib.cli.contracts import read_contract
    from toolcrib.release.candidate import CandidateServer, create_candidate
    from toolcrib.release.plan import Url

    plan = _load_toolbox_plan(arguments.plan, with_versions=False)
    try:
        url = TypeAdapter(Url).validate_python(arguments.url)
    except ValidationError:
        raise UsageError("URL must use https and contain no key. Put the key in a connection.") from None
    contract = read_contract(arguments.contract or url, arguments.key)
    if not contract.tools:
        raise UsageError("The new server lists no tools.")
    server = CandidateServer(url, arguments.connection, contract)
    operation = partial(create_candidate, server=server, dry_run=arguments.dry_run)
    return asdict(_run_with_lock(arguments, plan, operation))


def add_promote_arguments(parser: argparse.ArgumentParser) -> None:
    _add_common_arguments(parser, _run_promote)
    parser.add_argument(
        "--evidence",
        type=Path,
        default=Path(".toolcrib", "release", "evidence.json"),
        metavar="FILE",
        help="the output of `toolcrib qualify` (default: %(default)s)",
    )
    parser.add_argument(
        "--no-way-back",
        action="store_true",
        help="continue even if the old default's server has changed or is unavailable",
    )


def _run_promote(arguments: argparse.Namespace) -> dict[str, object]:
    from toolcrib.release.evidence import Evidence, EvidenceError
    from toolcrib.release.promotion import promote_version

    plan = _load_toolbox_plan(arguments.plan, with_versions=True)
    assert plan.toolbox
    if plan.rollback_target not in (None, plan.toolbox.expected_default):
        raise UsageError("A rollback restores `expected_default`, so `rollback_target` must be that version.")
    is_ci = os.environ.get("CI") or os.environ.get("TF_BUILD")
    if is_ci and not (arguments.state or os.environ.get("TOOLCRIB_STATE")):
        raise UsageError(
            "A CI run's files are discarded, and a rollback needs the promotion's record. "
            "Pass --state azure, or the path of a persistent file."
        )
    try:
        evidence = Evidence.load(arguments.evidence)
    except EvidenceError as error:
        raise UsageError(str(error)) from None
    operation = partial(
        promote_version, evidence=evidence, allow_no_rollback=arguments.no_way_back, dry_run=arguments.dry_run
    )
    record = _run_with_lock(arguments, plan, operation)
    return {"record": record.model_dump(mode="json") if record else None}


def add_rollback_arguments(parser: argparse.ArgumentParser) -> None:
    _add_common_arguments(parser, _run_rollback)
    add = parser.add_argument
    add("--from", dest="version", help="undo this version's promotion (default: the last one)")
    add("--force", action="store_true", help="switch the default even if the old version fails its checks")


def _run_rollback(arguments: argparse.Namespace) -> dict[str, object]:
    from toolcrib.release.promotion import roll_back_promotion

    plan = _load_toolbox_plan(arguments.plan, with_versions=False)
    operation = partial(
        roll_back_promotion, from_version=arguments.version, force=arguments.force, dry_run=arguments.dry_run
    )
    record = _run_with_lock(arguments, plan, operation)
    pinned_names = [consumer.name for consumer in plan.consumers if consumer.follows == record.new.version]
    return {"record": record.model_dump(mode="json"), "pinned_consumers": pinned_names}


def _load_toolbox_plan(path: Path, *, with_versions: bool) -> Plan:
    from toolcrib.release.plan import PlanError
    from toolcrib.release.plan_loader import load_plan

    try:
        plan = load_plan(path, with_versions=with_versions)
    except PlanError as error:
        raise UsageError(str(error)) from None
    if plan.toolbox is None:
        raise UsageError(f"{path} has no `toolbox`. Only a Foundry toolbox has a default version to change.")
    return plan


def _run_with_lock[T](
    arguments: argparse.Namespace, plan: Plan, operation: Callable[[VersionManager], Awaitable[T]]
) -> T:
    """Run `operation` while holding the toolbox's lock. A dry run only checks that the lock is free."""
    from toolcrib.release.journal import Journal, ReleaseError
    from toolcrib.release.plan import PlanError
    from toolcrib.release.promotion import VersionManager
    from toolcrib.release.toolbox import FoundryError, open_toolbox
    from toolcrib.screening import redact

    def report_progress(message: str) -> None:
        if arguments.json:
            print(escape_output(redact(message)), file=sys.stderr, flush=True)
        else:
            print_text(redact(message))

    async def run_operation(store: Store) -> T:
        assert plan.toolbox
        journal = Journal(store, plan.toolbox, f"{get_operator_name()} on {platform.node()}")
        async with contextlib.AsyncExitStack() as stack:
            client = await stack.enter_async_context(open_toolbox(plan.toolbox))
            if arguments.dry_run:
                await journal.check_lock(take_over=arguments.break_lock)
            else:
                await stack.enter_async_context(journal.hold_lock(take_over=arguments.break_lock))
            manager = VersionManager(plan, plan.toolbox, client, journal, report_progress, arguments.wait)
            return await operation(manager)

    try:
        with open_app_store(arguments, allow_create=True) as (store, runner):
            return runner.run(run_operation(store))
    except PlanError as error:
        raise UsageError(str(error)) from None
    except (ReleaseError, FoundryError) as error:
        raise CommandError(redact(str(error))) from None


def _parse_seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds <= _MAX_WAIT_SECONDS:
        raise argparse.ArgumentTypeError(f"expected a number of seconds from 0 to {_MAX_WAIT_SECONDS}")
    return seconds
