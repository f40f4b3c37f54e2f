"""`toolcrib doctor`."""

import argparse
import asyncio
import logging
import os
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path

from toolcrib.cli import contracts
from toolcrib.cli.output import CommandError, UsageError, print_json, print_text
from toolcrib.cli.target import build_credential_headers, run_with_client
from toolcrib.doctor import app, tools
from toolcrib.doctor.clients import KEY_HEADER
from toolcrib.protocol.client import McpClient
from toolcrib.protocol.contract import DEFAULT_PATH, Contract, ContractError
from toolcrib.protocol.errors import McpClientError
from toolcrib.release.checks import CheckResult, skip_checks
from toolcrib.release.endpoint import Endpoint, EndpointError
from toolcrib.screening import redact

_STATUS_LABELS = {"passed": "ok", "warning": "warning", "failed": "problem", "not_checked": "not_checked"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("source", nargs="?", default=".", metavar="APP_DIR|URL", help="what to check (default: .)")
    add("--json", action="store_true", help="print JSON")
    contracts.add_key_argument(parser)


def run(arguments: argparse.Namespace) -> int:
    """Check an app or a URL, and return the exit status: 1 if a check failed."""
    source = arguments.source.strip()
    if contracts.is_url(source):
        try:
            endpoint = Endpoint.parse(source)
        except EndpointError as error:
            raise UsageError(str(error)) from None
        target, results = endpoint.url, _check_url(endpoint, arguments.key)
    elif os.path.isfile(Path(source, "function_app.py")):  # noqa: PTH113  Path's raises on a very long name.
        target, results = str(Path(source).resolve()), _check_app(Path(source).resolve())
    else:  # Not quoted: it may be a URL that lacks its scheme and holds a key.
        raise UsageError("Give a directory with function_app.py, or a URL that starts with https://.")

    counts = Counter(result.status for result in results)
    if arguments.json:
        print_json({"target": target, "findings": [_serialize_result(result) for result in results]})
    else:
        print_text("\n".join([target, "", *map(_format_result, results), ""]))
        problems, warnings, unchecked = counts["failed"], counts["warning"], counts["not_checked"]
        print_text(f"Problems: {problems}. Warnings: {warnings}. Not checked: {unchecked}.")
    return 1 if counts["failed"] else 0


def _serialize_result(result: CheckResult) -> dict[str, str]:
    return {
        "check": result.id,
        "status": _STATUS_LABELS[result.status],
        "detail": result.detail,
        "fix": result.fix,
    }


def _format_result(result: CheckResult) -> str:
    lines = result.detail.splitlines()
    if result.fix:
        lines.append(f"{'To check' if result.status == 'not_checked' else 'Fix'}: {result.fix}")
    heading = f"{_STATUS_LABELS[result.status].replace('_', ' '):<13}{result.id:<12}"
    return heading + f"\n{' ' * len(heading)}".join(lines)


def _check_url(endpoint: Endpoint, key: str | None) -> list[CheckResult]:
    from toolcrib.doctor.server import check_server

    headers = build_credential_headers(key or endpoint.key or os.environ.get("TOOLCRIB_KEY"))
    token = headers.get("Authorization", "").removeprefix("Bearer ")
    return asyncio.run(check_server(endpoint, headers.get(KEY_HEADER), token))


def _check_app(directory: Path) -> list[CheckResult]:
    from toolcrib.cli.local_app import LocalAppClient
    from toolcrib.doctor import sample_data

    async def check_listing(client: McpClient) -> list[CheckResult]:
        results = list(tools.check_tools(await client.list_all("tools")))
        assert isinstance(client, LocalAppClient)
        results += await sample_data.check_sample_data(client.server)
        try:
            return [*results, app.check_contract(directory / DEFAULT_PATH, await Contract.read(client))]
        except (ContractError, McpClientError) as error:
            return [*results, *skip_checks(str(error), "contract")]

    results = app.check_settings(directory)
    host_log = BufferingHandler(capacity=1_000_000)
    host_log.setLevel(logging.WARNING)
    logging.getLogger("toolcrib.host").addHandler(host_log)
    try:
        listing = run_with_client(argparse.Namespace(url=None, app=directory, json=False), check_listing)
    except CommandError as error:
        if not any(result.detail == str(error) for result in results):
            fix = "Correct that, or install what it imports: pip install -r requirements.txt"
            results.append(CheckResult("app", "failed", redact(str(error)), fix))
        return [
            *results,
            *skip_checks("The app does not load.", *tools.CHECK_IDS, sample_data.CHECK_ID, "contract"),
        ]
    finally:
        logging.getLogger("toolcrib.host").removeHandler(host_log)
    # For example a function that the emulator skipped, which no other check covers.
    warnings = [CheckResult("app", "warning", redact(record.getMessage())) for record in host_log.buffer]
    return [*results, *(warnings or [CheckResult("app", "passed", "function_app.py loads.")]), *listing]
