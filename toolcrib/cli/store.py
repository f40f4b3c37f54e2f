"""Opens an app's store from its settings, without importing the app."""

import argparse
import asyncio
import contextlib
import getpass
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from toolcrib.approvals.requests import DecisionError
from toolcrib.cli.output import CommandError
from toolcrib.config.files import AppFileError, read_local_settings
from toolcrib.config.settings import AZURE_STATE, Settings, SettingsError, load_settings
from toolcrib.storage import open_store
from toolcrib.storage.store import Store, StoreError
from toolcrib.writes.claims import SettleError
from toolcrib.writes.completions import RepeatError


def add_store_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--app", type=Path, default=Path(), metavar="DIR", help="the app whose settings to use (default: .)")
    add("--state", help="a SQLite file, or `azure` (default: the app's TOOLCRIB_STATE)")
    add("--json", action="store_true", help="print JSON")


def add_store_subcommand(
    subparsers: argparse._SubParsersAction[argparse.ArgumentParser],
    name: str,
    run: Callable[[argparse.Namespace], int],
    summary: str,
) -> argparse.ArgumentParser:
    parser = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
    parser.set_defaults(run=run)
    add_store_arguments(parser)
    return parser


@contextlib.contextmanager
def open_app_store(
    arguments: argparse.Namespace, *, allow_create: bool = False
) -> Iterator[tuple[Store, asyncio.Runner]]:
    """Yield the store and a runner. Prompts run between the runner's calls, where Ctrl+C interrupts them."""
    try:
        store = open_store(load_app_settings(arguments, allow_create=allow_create))
        with asyncio.Runner() as runner:
            try:
                yield store, runner
            finally:
                runner.run(store.close())
    except (AppFileError, SettingsError, StoreError, DecisionError, RepeatError, SettleError) as error:
        raise CommandError(str(error)) from None


def load_app_settings(arguments: argparse.Namespace, *, allow_create: bool = False) -> Settings:
    app_directory = arguments.app
    if not app_directory.is_dir():
        raise CommandError(f"{app_directory} is not a directory. --app must contain function_app.py.")
    environment = {**read_local_settings(app_directory), **os.environ}
    environment["TOOLCRIB_AUTH"] = "key"  # The store needs none of Entra's settings.
    base_directory = app_directory.resolve()
    if arguments.state:
        environment["TOOLCRIB_STATE"] = arguments.state
        base_directory = Path.cwd()
    settings = load_settings(environment, base_directory)
    if settings.state != AZURE_STATE and not allow_create and not Path(settings.state).is_file():
        raise CommandError(
            f"There is no state at {settings.state}. Either the app has stored nothing yet, or it uses "
            "another store: pass --app or --state. `toolcrib serve --dev` prints the path of its store."
        )
    return settings


def get_operator_name() -> str:
    try:
        user_name = getpass.getuser()
    except OSError:  # A container's user may have no name.
        user_name = "an unnamed user"
    return f"{user_name} (command line)"
