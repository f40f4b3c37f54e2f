"""`toolcrib disable` and `toolcrib enable`."""

import argparse
import time
from pathlib import Path

from toolcrib.cli.output import CommandError, UsageError, format_lines, print_result
from toolcrib.cli.store import add_store_arguments, get_operator_name, open_app_store
from toolcrib.display import escape_invisible
from toolcrib.storage.switches import REFRESH_SECONDS, Switches
from toolcrib.text import format_suggestion, format_timestamp

_MAX_REASON_LENGTH = 500


def add_enable_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_command, is_disabling=False, reason="")
    parser.add_argument("tool", nargs="?", metavar="TOOL", help="omit it to list the disabled tools")
    add_store_arguments(parser)


def add_disable_arguments(parser: argparse.ArgumentParser) -> None:
    add_enable_arguments(parser)
    parser.set_defaults(is_disabling=True)
    parser.add_argument("--reason", default="", help="sent to agents that call the tool")
    parser.add_argument("--force", action="store_true", help="do not load the app to check the name")


def _run_command(arguments: argparse.Namespace) -> int:
    if len(arguments.reason) > _MAX_REASON_LENGTH:
        raise UsageError(f"--reason must have at most {_MAX_REASON_LENGTH} characters.")
    if arguments.tool and arguments.is_disabling and not arguments.force:
        _check_tool_exists(arguments.app, arguments.tool)
    tool_name = arguments.tool
    # A read-only app has no state file until its first tool is disabled.
    is_app = (arguments.app / "function_app.py").is_file() and not arguments.state
    with open_app_store(arguments, allow_create=is_app) as (store, runner):
        switches = Switches(store, time.time)
        if tool_name and arguments.is_disabling:
            runner.run(switches.disable(tool_name, by=get_operator_name(), reason=arguments.reason))
        elif tool_name:
            if tool_name.lower() not in runner.run(switches.read_disabled()):
                raise CommandError(f"{tool_name} is not disabled. `toolcrib enable` lists disabled tools.")
            runner.run(switches.enable(tool_name))
        disabled_tools = runner.run(switches.read_disabled())
        store_location = getattr(store, "path", "Azure Tables")

    if tool_name:
        state = "disabled" if arguments.is_disabling else "enabled"
        text = f"{escape_invisible(tool_name)} is {state} within {REFRESH_SECONDS} seconds "
        text += f"on every instance that uses {store_location}."
    else:
        text = format_lines(
            f"{name}  since {format_timestamp(entry['at'])} by {entry['by']}  {entry['reason']}"
            for name, entry in disabled_tools.items()
        )
    print_result(text or "No tool is disabled.", disabled_tools, as_json=arguments.json)
    return 0


def _check_tool_exists(app_directory: Path, tool_name: str) -> None:
    """A misspelled name would leave the tool running while the operator believes it is disabled."""
    from toolcrib.cli.target import load_server

    try:
        names = [name.lower() for name in load_server(app_directory).tools]
    except CommandError as error:
        raise CommandError(f"{error} With --force the name is not checked against the app.") from None
    if tool_name.lower() not in names:
        raise CommandError(f"The app has no tool {tool_name!r}.{format_suggestion(tool_name, names)}")
