"""`toolcrib new`: writes an app from the template, a wheel of toolcrib, and the starter files."""

import argparse
import json
import re
from contextlib import ExitStack, suppress
from importlib.metadata import PackageNotFoundError
from pathlib import Path

from toolcrib.cli.output import CommandError, UsageError, print_text
from toolcrib.cli.scaffold import template
from toolcrib.cli.scaffold.wheel import build_wheel
from toolcrib.protocol.contract import Contract

_STARTER_DIRECTORY = Path(template.__file__).with_name("starter")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the command's arguments to `parser`."""
    parser.set_defaults(run=run)
    parser.add_argument("directory", type=Path, metavar="DIR", help="a new or empty directory")
    parser.add_argument("--minimal", action="store_true", help="one tool instead of the example suites")


def run(arguments: argparse.Namespace) -> int:
    """Create the app, and return the exit code."""
    directory: Path = arguments.directory
    hint = "DIR must be a new or empty directory."
    try:
        if directory.exists() and not directory.is_dir():
            raise UsageError(f"{directory} is a file. {hint}")
        if directory.exists() and (first_entry := min(directory.iterdir(), default=None)):
            raise UsageError(f"{directory} is not empty: it contains {first_entry.name}. {hint}")
        _write_files(directory, _build_app_files(minimal=arguments.minimal))
    except PackageNotFoundError:
        raise CommandError("toolcrib is not installed. In its directory, run: pip install -e .") from None
    except OSError as error:
        raise CommandError(f"Cannot create {error.filename or directory}: {error.strerror}.") from None
    print_text(
        f"Created an app in {directory}. In that directory:\n\n"
        "  toolcrib serve --dev    runs it\n"
        "  README.md               explains how to test it, add tools and deploy it"
    )
    return 0


def _build_app_files(*, minimal: bool) -> dict[str, bytes]:
    """Return the content of each file by its relative path."""
    patterns = template.MINIMAL_PATTERNS if minimal else template.FULL_PATTERNS
    paths = template.find_files(template.get_root(), patterns)
    files = {name: path.read_bytes() for name, path in paths.items()}

    wheel_name, wheel_content = build_wheel()
    files[f"vendor/{wheel_name}"] = wheel_content
    pins = [line for line in files["requirements.txt"].decode().splitlines() if not line.startswith("#")]
    for name in ("README.md", "pytest.ini", "requirements.txt", "requirements-dev.txt"):
        files[name] = (
            _read_starter_file(name).format(wheel=f"./vendor/{wheel_name}", pins="\n".join(pins)).encode()
        )
    files[template.WORKFLOW_PATH] = _adapt_workflow(
        files[template.WORKFLOW_PATH].decode(), wheel_name
    ).encode()
    if minimal:
        files |= _build_minimal_app_files(files["host.json"])
    files["release/baseline.json"] = files["schemas/contract.json"]
    return files


def _adapt_workflow(workflow: str, wheel_name: str) -> str:
    """Rewrite `workflow` for an app, which is not a package and has none of toolcrib's scripts or docs."""
    install_command = "pip install -r requirements-dev.txt"
    replacements = {
        r"run: pip install [^\r\n]*": f'run: {install_command} "./vendor/{wheel_name}[foundry]"',
        r"run: scripts/lint": f"run: {install_command}",
        r"(?:#.*\n *)?- run: .*scripts/test": "- run: pytest",
        r"docs/": "toolcrib's docs/",
    }
    for pattern, replacement in replacements.items():
        workflow = re.sub(pattern, replacement, workflow)
    return workflow


def _build_minimal_app_files(host_json: bytes) -> dict[str, bytes]:
    host_config = json.loads(host_json)
    mcp_config = host_config["extensions"]["mcp"]
    # The first sentence names the example suites.
    mcp_config["instructions"] = mcp_config["instructions"].partition(". ")[2]

    # The only tool is also in the full app, so its contract is a subset of that app's.
    full_contract = json.loads((template.get_root() / "schemas/contract.json").read_bytes())
    tools = [tool for tool in full_contract["tools"] if tool["name"] == "whoami"]
    texts = {
        "function_app.py": _read_starter_file("minimal_app.py"),
        "host.json": json.dumps(host_config, indent=2) + "\n",
        "release/plan.yaml": _read_starter_file("minimal_plan.yaml"),
        "schemas/contract.json": Contract.from_listing({"tools": tools}).to_json(),
    }
    return {name: text.encode() for name, text in texts.items()}


def _read_starter_file(name: str) -> str:
    return (_STARTER_DIRECTORY / f"{name}.in").read_text(encoding="utf-8")


def _write_files(directory: Path, files: dict[str, bytes]) -> None:
    """Write all of `files`, or remove what was created if any write fails.

    This does not rename a temporary directory, because `directory` may be a shell's working directory.
    """
    with ExitStack() as cleanup:
        for name, content in files.items():
            path = directory / name
            for parent in reversed(path.parents):
                if not parent.is_dir():
                    parent.mkdir()
                    cleanup.callback(_remove_path, parent)
            with path.open("xb") as file:
                cleanup.callback(_remove_path, path)
                file.write(content)
        cleanup.pop_all()


def _remove_path(path: Path) -> None:
    with suppress(OSError):  # A cleanup error must not mask the original error.
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()
