"""The `toolcrib` command."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence

from toolcrib import __version__
from toolcrib.cli.output import CommandError, escape_output

# Each function adds a command's arguments to a parser, and sets the default `run` to its handler, which
# takes the parsed arguments and returns the exit code. Only the selected command's module is imported.
COMMANDS = {
    "new": ("new:add_arguments", "Create an app that is ready to serve, test and deploy."),
    "serve": ("serve:add_arguments", "Run a function app on this machine."),
    "list": ("listing:add_arguments", "List the tools, resources and prompts of an app or a server."),
    "call": ("call:add_arguments", "Call one tool of an app or a server."),
    "config": ("config:add_arguments", "Print a client's configuration for a server, without secrets."),
    "doctor": ("doctor:add_arguments", "Diagnose an app or a server, and suggest fixes."),
    "approvals": ("approvals:add_arguments", "List, show, approve or deny approval requests."),
    "outcomes": ("outcomes:add_arguments", "List or settle the writes whose outcome is unknown."),
    "disable": ("switch:add_disable_arguments", "Disable a tool on every instance, without deploying."),
    "enable": ("switch:add_enable_arguments", "Enable a disabled tool."),
    "embed": ("embed:add_arguments", "Precompute the vectors of hybrid tool search."),
    "freeze": ("contracts:add_freeze_arguments", "Write a server's contract, or check it for drift."),
    "diff": ("contracts:add_diff_arguments", "List the changes between two contracts, by severity."),
    "accept": ("contracts:add_accept_arguments", "Record a contract as a release plan's baseline."),
    "qualify": ("qualify:add_arguments", "Test a candidate against a release plan, and write evidence."),
    "candidate": ("releases:add_candidate_arguments", "Create an unpromoted Foundry toolbox version."),
    "promote": ("releases:add_promote_arguments", "Make a qualified toolbox version the default."),
    "rollback": ("releases:add_rollback_arguments", "Restore the previous default toolbox version."),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit code is 0 for success, 1 for a failure and 2 for a usage error."""
    argv = sys.argv[1:] if argv is None else argv
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A Windows pipe may not use a Unicode encoding.
    parser = build_parser(_parse_command_name(argv[:1]))
    # argparse cannot parse intermixed arguments for subparsers, each of which sets its own `run`.
    parse = parser.parse_intermixed_args if parser.get_default("run") else parser.parse_args
    arguments = parse(argv[1:])
    try:
        return int(arguments.run(arguments))
    except CommandError as error:
        print(escape_output(f"toolcrib: {error}"), file=sys.stderr, flush=True)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # A reader such as `head` exited. Flushing stdout at exit would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def build_parser(command_name: str) -> argparse.ArgumentParser:
    """Import the module of one command, and return that command's parser."""
    reference, summary = COMMANDS[command_name]
    module_name, function_name = reference.split(":")
    parser = argparse.ArgumentParser(f"toolcrib {command_name}", description=summary, allow_abbrev=False)
    getattr(importlib.import_module(f"toolcrib.cli.{module_name}"), function_name)(parser)
    return parser


def _parse_command_name(argv: Sequence[str]) -> str:
    parser = argparse.ArgumentParser(prog="toolcrib", description="MCP servers on Azure Functions.")
    parser.add_argument("--version", action="version", version=f"toolcrib {__version__}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    command_name: str | None = parser.parse_args(argv).command
    if command_name is None:
        parser.error(f"choose a command: {', '.join(COMMANDS)}")
    return command_name
