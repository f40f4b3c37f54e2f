"""`toolcrib approvals`."""

import argparse
import sys
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

from toolcrib.approvals.requests import DECISION_SECONDS, ApprovalRequest, Approvals
from toolcrib.cli.output import CommandError, UsageError, format_call, print_result, print_stream, print_text
from toolcrib.cli.store import add_store_subcommand, get_operator_name, load_app_settings, open_app_store
from toolcrib.display import format_caller, format_time

_HISTORY_LIMIT = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    subparsers = parser.add_subparsers(required=True)
    subparser = add_store_subcommand(subparsers, "list", _list_requests, "List the pending requests.")
    subparser.add_argument("--all", action="store_true", help=f"the latest {_HISTORY_LIMIT}, in any state")
    for action in ("show", "approve", "deny"):
        summary = f"{action.capitalize()} one request."
        subparser = add_store_subcommand(subparsers, action, partial(_handle_request, action), summary)
        subparser.add_argument("id", metavar="ID", help="the request's id")
        if action != "show":
            subparser.add_argument("--note", default="", help="stored; the agent reads it after a denial")
        if action == "approve":
            subparser.add_argument("--yes", action="store_true", help="do not prompt for confirmation")


def _list_requests(arguments: argparse.Namespace) -> int:
    requests: Iterable[ApprovalRequest]
    with open_app_store(arguments) as (store, runner):
        approvals = Approvals(store, time.time, load_app_settings(arguments))
        if arguments.all:
            requests = runner.run(approvals.list_history(limit=_HISTORY_LIMIT))
        else:
            pending_ids = runner.run(approvals.list_pending_ids(lambda _: True))
            requests = filter(None, (runner.run(approvals.get(approval_id)) for approval_id in pending_ids))
        items = ((_format_request(request), _serialize_request(request)) for request in requests)
        print_stream(items, "No request is waiting.", as_json=arguments.json)
    return 0


def _handle_request(action: str, arguments: argparse.Namespace) -> int:
    with open_app_store(arguments) as (store, runner):
        approvals = Approvals(store, time.time, load_app_settings(arguments))
        request = runner.run(approvals.get(arguments.id.strip().lower()))
        if request is None:
            raise CommandError(f"No request has the id {arguments.id}. See `toolcrib approvals list`.")
        text = _format_request(request)
        if action == "approve":
            if not arguments.yes and request.get_state(time.time()) == "pending":
                _confirm_approval(text)
            elif not arguments.json:
                print_text(text)
            text = f"Approved. The agent has {DECISION_SECONDS} seconds to repeat its call."
        elif action == "deny":
            text = "Denied."
        if action != "show":
            approve, operator = action == "approve", get_operator_name()
            decision = approvals.decide(request.id, approve=approve, by=operator, note=arguments.note)
            request = runner.run(decision)
    print_result(text, _serialize_request(request), as_json=arguments.json)
    return 0


def _confirm_approval(request_text: str) -> None:
    """Prompt on stderr, so that the operator sees the request even when stdout is piped."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("There is no terminal to prompt on. Read the request with `show`, then add --yes.")
    print(f"{request_text}\nApprove this call? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CommandError("Not approved. The request is still pending.")


def _format_request(request: ApprovalRequest) -> str:
    now = time.time()
    state = request.get_state(now)
    fields = {
        "Asked by": format_caller(request.requester),
        "Asked": format_time(request.created_at, now),
        "Role": request.role,
        "Decided by": request.decided_by,
        "Note": request.note,
    }
    if state in ("pending", "approved"):
        fields["Expires"] = format_time(request.expires_at, now)
    return format_call(f"{request.id}  {request.tool}  {state}", fields, request.arguments, request.scope)


def _serialize_request(request: ApprovalRequest) -> dict[str, Any]:
    names = ("id", "tool", "role", "caller", "scope", "arguments", "created_at", "expires_at")
    fields = {name: getattr(request, name) for name in (*names, "decided_by", "decided_at", "note")}
    return fields | {"state": request.get_state(time.time())}
