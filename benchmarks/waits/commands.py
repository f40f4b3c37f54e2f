"""The start-up time of commands, in an app's directory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import cycle

from benchmarks.waits import Step, Wait, catalogs
from tests.support.server import serve
from toolcrib.cli import COMMANDS


@contextmanager
def prepare_help(count: int) -> Iterator[Step]:
    names = cycle(COMMANDS)
    with catalogs.create_app(count) as directory:
        yield lambda: catalogs.run_command(directory, next(names), "--help", expected_output="usage:")


@contextmanager
def prepare_remote_call(count: int) -> Iterator[Step]:
    with catalogs.create_app(count) as directory, serve(directory) as server:
        arguments = "call", "--url", server.url, "get_rows", "count=1"
        yield partial(catalogs.run_command, directory, *arguments, expected_output="Pallet 0")


WAITS = [
    Wait("`--help`, over all commands", 20, "tools", prepare_help, repeats=len(COMMANDS)),
    Wait("`toolcrib call --url`", 20, "tools", prepare_remote_call, repeats=1),
]
