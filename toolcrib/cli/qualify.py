"""`toolcrib qualify`."""

import argparse
import sys
from pathlib import Path

from toolcrib.cli.output import UsageError, escape_output, print_json, print_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("plan", type=Path, metavar="PLAN", help="a release plan, such as release/plan.yaml")
    add(
        "-o",
        "--output",
        type=Path,
        default=Path(".toolcrib", "release"),
        metavar="DIR",
        help="where evidence.json, junit.xml and report.html go (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the evidence")


def run(arguments: argparse.Namespace) -> int:
    """Qualify the plan's candidate, and return the exit status: 1 if it is blocked."""
    import asyncio

    from toolcrib.release.plan import PlanError
    from toolcrib.release.plan_loader import load_plan
    from toolcrib.release.qualify import qualify, reports

    output_directory: Path = arguments.output
    try:
        plan = load_plan(arguments.plan)
        output_directory.mkdir(parents=True, exist_ok=True)
        _show_progress(f"Qualifying version {plan.version} at {plan.url}")
        evidence = asyncio.run(qualify(plan, lambda check: _show_progress(reports.format_check(check))))
        evidence.save(output_directory / "evidence.json")
        (output_directory / "junit.xml").write_bytes(reports.format_junit(evidence))
        (output_directory / "report.html").write_text(reports.format_html(evidence), encoding="utf-8")
    except PlanError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        path = error.filename or output_directory
        raise UsageError(f"{path}: {error.strerror}. Choose another --output.") from None
    if arguments.json:
        print_json(evidence.model_dump(mode="json"))
    else:
        print_text(reports.format_text(evidence))
        print_text(f"Evidence, JUnit XML and report.html are in {output_directory}.")
    return int(not evidence.passed)


def _show_progress(line: str) -> None:
    print(escape_output(line), file=sys.stderr, flush=True)
