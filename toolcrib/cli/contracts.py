"""`toolcrib freeze`, `toolcrib diff` and `toolcrib accept`."""

import argparse
import sys
from pathlib import Path

from toolcrib.cli.output import CommandError, UsageError, escape_output, print_json, print_text
from toolcrib.protocol.contract import DEFAULT_PATH, Contract, ContractError
from toolcrib.release import diff
from toolcrib.release.toolbox_contract import convert_to_server_contract, find_prefix


def add_freeze_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_freeze)
    add_key_argument(parser)
    add = parser.add_argument
    add("source", nargs="?", default=".", metavar="APP_DIR|URL", help="the app or server (default: .)")
    add("-o", "--output", type=Path, metavar="FILE", help=f"default: the app's {DEFAULT_PATH}")
    add("--check", action="store_true", help="write nothing, and exit 1 if the file has drifted")


def _run_freeze(arguments: argparse.Namespace) -> int:
    source = arguments.source
    is_app = not is_url(source) and Path(source).is_dir()
    app_directory = Path(source) if is_app else Path()
    path = arguments.output or app_directory / DEFAULT_PATH
    contract = _read_nonempty_contract(source, arguments.key)

    if not arguments.check:
        _write_contract(contract, path)
        print_text(f"Froze {len(contract.tools)} tools in {path}\n{contract.digest}")
        return 0

    if not path.exists():
        print_text(f"{path} does not exist. Run `toolcrib freeze`, and commit that file.")
        return 1
    frozen_contract = read_contract(str(path))
    if frozen_contract.digest == contract.digest:
        print_text(f"{path} is up to date.\n{contract.digest}")
        return 0
    report = diff.format_text(diff.diff_contracts(frozen_contract, contract))
    print_text(f"{report}\n{path} has drifted. If that is intended, run `toolcrib freeze`.")
    return 1


def add_diff_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_diff)
    add_key_argument(parser)
    add = parser.add_argument
    add(
        "old", nargs="?", metavar="OLD", help='a contract, a {"tools": [...]} file, an app directory or a URL'
    )
    add("new", nargs="?", metavar="NEW", help="the later contract, in any of the same forms")
    add("--plan", type=Path, help="a release plan, whose declared changes are accepted")
    add("--format", choices=["text", "json", "markdown"], default="text")
    add("--json", dest="format", action="store_const", const="json", help="short for --format json")
    add("--rules", action="store_true", help="list the rules instead")


def _run_diff(arguments: argparse.Namespace) -> int:
    if arguments.rules:
        print_text(
            "\n".join(f"{rule.level:<10}{name:<29}{rule.description}" for name, rule in diff.RULES.items())
        )
        return 0
    if arguments.new is None:
        raise UsageError("Two contracts are required: toolcrib diff OLD NEW.")
    if Path(arguments.old).is_dir() and Path(arguments.new).is_dir():
        raise UsageError(
            "Two apps cannot be loaded at once. Freeze the old one, and pass its contract as OLD."
        )
    declared_changes = _load_declared_changes(arguments.plan) if arguments.plan else {}
    old = read_contract(arguments.old, arguments.key)
    new = read_contract(arguments.new, arguments.key)
    changes = diff.diff_contracts(*_align_tool_names(old, new), declared_changes)
    if arguments.format == "json":
        print_json(
            {"old": old.digest, "new": new.digest, "changes": list(map(diff.serialize_change, changes))}
        )
    elif arguments.format == "markdown":
        print_text(diff.format_markdown(changes))
    else:
        print_text(diff.format_text(changes))
    return int(any(change.is_blocking for change in changes))


def _load_declared_changes(plan_path: Path) -> dict[str, str]:
    from toolcrib.release.plan import PlanError
    from toolcrib.release.plan_loader import load_declared_changes

    try:
        return load_declared_changes(plan_path)
    except PlanError as error:
        raise UsageError(str(error)) from None


def add_accept_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run_accept)
    add_key_argument(parser)
    add = parser.add_argument
    add("plan", type=Path, metavar="PLAN", help="the release plan whose `baseline` file is replaced")
    add("source", nargs="?", default=".", metavar="SOURCE", help="an app, a URL or a contract (default: .)")
    add("--force", action="store_true", help="also accept changes that match `forbidden_drift`")


def _run_accept(arguments: argparse.Namespace) -> int:
    from toolcrib.release.plan import PlanError
    from toolcrib.release.plan_loader import load_baseline_settings, validate_baseline_path

    try:
        path, forbidden_patterns = load_baseline_settings(arguments.plan)
        validate_baseline_path(path)
    except PlanError as error:
        raise UsageError(str(error)) from None
    contract = _read_nonempty_contract(arguments.source, arguments.key)
    if path.exists():
        changes = diff.diff_contracts(*_align_tool_names(read_contract(str(path)), contract))
        print_text(diff.format_text(changes, with_summary=False) or "No changes.")
        forbidden_ids = [
            change.id
            for change in changes
            if any(diff.matches_pattern(pattern, change.id) for pattern in forbidden_patterns)
        ]
        if forbidden_ids and not arguments.force:
            raise CommandError(
                f"`forbidden_drift` matches {', '.join(map(repr, forbidden_ids))}. "
                "The baseline is unchanged. If that change is intended, add --force."
            )
    _write_contract(contract, path)
    print_text(
        f"Accepted {len(contract.tools)} tools as the baseline in {path}. Commit it.\n{contract.digest}"
    )
    return 0


def add_key_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--key`, for commands that read a contract from a URL."""
    parser.add_argument(
        "--key", help="a URL's key; or set TOOLCRIB_KEY, or TOOLCRIB_TOKEN for a bearer token"
    )


def is_url(source: str) -> bool:
    """Return whether the command-line argument `source` is an HTTP URL rather than a path."""
    return source.lower().startswith(("http://", "https://"))


def read_contract(source: str, key: str | None = None) -> Contract:
    """Return the contract of `source`: a file, an app directory, or a URL that is called with `key`.

    Raises:
        UsageError: For every failure, so that exit code 1 always means that contracts differ.
    """
    try:
        if not is_url(source) and not Path(source).is_dir():
            return Contract.load(Path(source))
        from toolcrib.cli.target import read_complete_contract, run_with_client

        url = source if is_url(source) else None
        target = argparse.Namespace(url=url, app=Path(source), key=key, json=False)
        return run_with_client(target, read_complete_contract)
    except (ContractError, CommandError) as error:
        raise UsageError(str(error)) from None


def _read_nonempty_contract(source: str, key: str | None) -> Contract:
    contract = read_contract(source, key)
    if not any(contract.entries.values()):
        raise UsageError("The server lists nothing. A toolbox does that when its connection is rejected.")
    return contract


def _write_contract(contract: Contract, path: Path) -> None:
    """Replace `path` atomically."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = path.with_name(f"{path.name}.tmp")
        temporary_path.write_text(contract.to_json(), encoding="utf-8", newline="\n")
        temporary_path.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None


def _align_tool_names(old: Contract, new: Contract) -> tuple[Contract, Contract]:
    """If one contract is a toolbox's listing of the other, remove what the toolbox added."""
    if prefix := find_prefix(new, old):
        new = convert_to_server_contract(new, prefix)
    elif prefix := find_prefix(old, new):
        old = convert_to_server_contract(old, prefix)
    if prefix:
        print(
            escape_output(f"Tool names are compared without the toolbox prefix {prefix!r}."), file=sys.stderr
        )
    return old, new
