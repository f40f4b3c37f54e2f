"""`toolcrib outcomes`."""

import argparse
import time
from typing import Any

from toolcrib.cli.output import CommandError, format_call, print_result, print_stream
from toolcrib.cli.store import add_store_subcommand, get_operator_name, open_app_store
from toolcrib.display import escape_invisible, format_caller, format_time
from toolcrib.writes.claims import Claim, Claims
from toolcrib.writes.completions import Completions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True)
    subparser = add_store_subcommand(subparsers, "list", _list_outcomes, "List the unknown outcomes.")
    subparser.add_argument("--settled", action="store_true", help="list the latest 50 settlements instead")

    subparser = add_store_subcommand(subparsers, "settle", _settle_outcome, "Record a write's outcome.")
    subparser.add_argument("id", metavar="ID", help="the attempt's id")
    outcome = subparser.add_mutually_exclusive_group(required=True)
    outcome.add_argument("--happened", action="store_true", help="the write took effect")
    outcome.add_argument("--did-not-happen", action="store_true", help="it had no effect, and may be retried")

    subparser = add_store_subcommand(subparsers, "allow-repeat", _allow_repeat, "Let a write run once more.")
    subparser.add_argument("id", metavar="ID", help="the repeat_id of the DUPLICATE_CALL error")


def _list_outcomes(arguments: argparse.Namespace) -> int:
    with open_app_store(arguments) as (store, runner):
        claims = Claims(store, time.time)
        if arguments.settled:
            records = runner.run(claims.list_settlements())
            text = "\n".join(map(_format_settlement, records)) or "No outcome has been settled."
            print_result(text, records, as_json=arguments.json)
            return 0
        unknown_keys = runner.run(claims.list_unknown_keys(lambda _: True))
        unknown_claims = filter(None, (runner.run(claims.get(*key)) for key in unknown_keys))
        items = ((_format_claim(claim), _serialize_claim(claim)) for claim in unknown_claims)
        print_stream(items, "No outcome is unknown.", as_json=arguments.json)
    return 0


def _settle_outcome(arguments: argparse.Namespace) -> int:
    operator = get_operator_name()
    with open_app_store(arguments) as (store, runner):
        claims = Claims(store, time.time)
        claim = runner.run(claims.find_unknown(arguments.id.strip().lower()))
        if claim is None:
            raise CommandError(f"No unknown outcome has the id {arguments.id}. It may have been settled.")
        runner.run(claims.settle(claim, happened=arguments.happened, by=operator))
    text = f"Settled: {claim.tool} {_format_outcome(arguments.happened)}."
    data = {"id": claim.id, "tool": claim.tool, "happened": arguments.happened, "by": operator}
    print_result(text, data, as_json=arguments.json)
    return 0


def _allow_repeat(arguments: argparse.Namespace) -> int:
    operator = get_operator_name()
    with open_app_store(arguments) as (store, runner):
        completions = Completions(store, time.time)
        completion = runner.run(completions.get(arguments.id.strip().lower()))
        if completion is None:
            raise CommandError(f"No write has the repeat_id {arguments.id}. It may be allowed already.")
        runner.run(completions.allow_repeat(completion, by=operator))
    summary = completion.summary or {}
    heading = f"Allowed: {summary.get('tool', 'the write')} may run once more."
    text = format_call(heading, {}, summary.get("arguments"), summary.get("scope"))
    data = {"id": completion.repeat_id, "tool": summary.get("tool"), "by": operator}
    print_result(text, data, as_json=arguments.json)
    return 0


def _format_settlement(record: dict[str, Any]) -> str:
    return (
        f"{record['id']}  {record['tool']}  {_format_outcome(record['happened'])}, "
        f"said {escape_invisible(record['by'])}, {format_time(record['at'], time.time())}"
    )


def _format_outcome(happened: bool) -> str:
    return "happened" if happened else "did not happen"


def _format_claim(claim: Claim) -> str:
    now = time.time()
    fields = {
        "Called by": format_caller(claim.requester),
        "Started": format_time(claim.started_at, now),
        "Correlation": claim.correlation_id,
    }
    if claim.may_still_run(now):
        fields["Lease ends"] = format_time(claim.lease_end_at, now)
    return format_call(f"{claim.id}  {claim.tool}", fields, claim.arguments, claim.scope)


def _serialize_claim(claim: Claim) -> dict[str, Any]:
    names = ("id", "tool", "caller", "scope", "arguments", "correlation_id", "approval_id")
    fields = {name: getattr(claim, name) for name in (*names, "started_at", "lease_end_at")}
    return fields | {"may_still_run": claim.may_still_run(time.time())}
