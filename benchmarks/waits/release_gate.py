"""Freezing, comparing and qualifying, each from the command's start to its end."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks.waits import Step, Wait, catalogs, create_temporary_directory
from tests.support.server import serve
from toolcrib.protocol.contract import Contract


@contextmanager
def prepare_freeze(count: int) -> Iterator[Step]:
    with catalogs.create_app(count) as directory:
        yield partial(catalogs.run_command, directory, "freeze", expected_output=f"Froze {count} tools")


@contextmanager
def prepare_diff(count: int) -> Iterator[Step]:
    """One tool in ten gains a required argument."""
    tools = catalogs.generate_tools(count)
    with create_temporary_directory() as directory:
        (directory / "old.json").write_text(
            Contract.from_listing({"tools": tools}).to_json(), encoding="utf-8"
        )
        for tool in tools[::10]:
            tool["inputSchema"]["properties"]["tenant"] = {"type": "string"}
            tool["inputSchema"]["required"].append("tenant")
        (directory / "new.json").write_text(
            Contract.from_listing({"tools": tools}).to_json(), encoding="utf-8"
        )
        last = tools[::10][-1]["name"]
        yield partial(
            catalogs.run_command, directory, "diff", "old.json", "new.json", expected_output=last, status=1
        )


@contextmanager
def prepare_qualify(count: int) -> Iterator[Step]:
    """The plan has a scenario and a control for every ten tools."""
    call = {"tool": "get_rows", "arguments": {"count": 2}}
    control = {"kind": "unknown_argument", "tool": "get_rows", "arguments": {"count": 2, "all": True}}
    with catalogs.create_app(count) as directory, serve(directory) as candidate:
        catalogs.run_command(directory, "freeze", "-o", "baseline.json", expected_output="Froze")
        plan = {
            "owner": "Benchmarks",
            "candidate": {"url": candidate.url, "version": "1"},
            "baseline": "baseline.json",
            "scenarios": [{"name": f"Read {n}", "calls": [call]} for n in range(count // 10)],
            "controls": [{"name": f"Refuse {n}", **control} for n in range(count // 10)],
        }
        catalogs.write_json(directory / "plan.yaml", plan)
        yield partial(catalogs.run_command, directory, "qualify", "plan.yaml", expected_output="report.html")


WAITS = [
    Wait("`toolcrib freeze`", 100, "tools", prepare_freeze, repeats=1),
    Wait("`toolcrib diff`", 500, "tools", prepare_diff, repeats=1),
    Wait("`toolcrib qualify`", 100, "tools", prepare_qualify, repeats=1),
]
