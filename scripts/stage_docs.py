"""Assemble the sources of the documentation site: `python scripts/stage_docs.py OUTPUT_DIRECTORY`.

The pages are written for GitHub, so they link to files anywhere in the repository. This copies the pages and
those files in the same layout, and appends the generated parts of the API and command references.
"""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import toolcrib
import toolcrib.testing
from toolcrib import cli

ROOT = Path(__file__).resolve().parents[1]
LINK_PATTERN = re.compile(r"\]\((?!\w+:)([^)#]+)")

# By default a class shows its members that have a docstring. These mkdocstrings options override that.
_SHOW_ALL_FIELDS = {"show_if_no_docstring": True, "inherited_members": True, "show_labels": False}
OPTIONS_BY_NAME: dict[str, Mapping[str, object]] = {
    "CallContext": {"members": ["seconds_left", "get_header"]},  # Its docstring lists the public fields.
    "Caller": {"filters": ["!^_", "!^(as|from)_json$"]},
    "Credential": {"show_if_no_docstring": True},
    "ErrorCode": _SHOW_ALL_FIELDS,
    "ErrorData": _SHOW_ALL_FIELDS,
    "HttpClient": {"show_if_no_docstring": True, "filters": ["!^_", "!^exchange$"]},
    "HttpResponse": {"filters": ["!^_", "!^writes$", "!^describe_"]},
    "Progress": {"merge_init_into_class": False},  # Only the server constructs these two.
    "Records": {"merge_init_into_class": False, "show_if_no_docstring": True},
    "RequestOptions": _SHOW_ALL_FIELDS,
    "Server": {
        "members": [
            *("state", "list_tools", "list_resources", "list_prompts"),
            *("call_tool", "read_resource", "get_prompt", "start", "close"),
        ]
    },
    "ToolError": {"members": False},
    "ToolOptions": _SHOW_ALL_FIELDS,
}


def stage_sources(output_directory: Path) -> None:
    """Write the site's configuration to `output_directory`, and its pages to the subdirectory `source`."""
    source_directory = output_directory / "source"
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        stage_page(page, source_directory)
    shutil.copy(ROOT / "docs/zensical.toml", output_directory)
    for name, text in {"api.md": build_api_reference(), "commands.md": build_command_reference()}.items():
        with (source_directory / "docs" / name).open("a", encoding="utf-8") as file:
            file.write(text)


def stage_page(page: Path, source_directory: Path) -> None:
    """Copy `page` and the files that it links to. A link to a directory gets a page that lists its files."""

    def stage_link_target(link: re.Match[str]) -> str:
        target = (page.parent / link[1]).resolve()
        if not target.exists():
            sys.exit(f"{page.relative_to(ROOT)} links to {link[1]}, which does not exist.")
        if target.suffix == ".md":
            return link[0]
        if target.is_file():
            copy_file(target, source_directory)
            return f"]({get_visible_path(link[1])}"
        lines = [f"# {target.relative_to(ROOT).as_posix()}\n"]
        index_path = get_staged_path(target / "index.md", source_directory)
        for path in sorted(target.iterdir()):
            if path.is_file():
                copy_file(path, source_directory)
                lines.append(f"- [`{path.name}`]({get_visible_path(path.name)})")
        write_file(index_path, "\n".join(lines))
        return f"]({get_visible_path(link[1].rstrip('/'))}/index.md"

    text = LINK_PATTERN.sub(stage_link_target, page.read_text(encoding="utf-8"))
    write_file(get_staged_path(page, source_directory), text)


def get_visible_path(path: str) -> str:
    """Remove the leading dot of names such as `.github`, because the site omits hidden files."""
    return re.sub(r"(^|/)\.(?=\w)", r"\1", path)


def get_staged_path(path: Path, source_directory: Path) -> Path:
    return source_directory / get_visible_path(path.relative_to(ROOT).as_posix())


def copy_file(path: Path, source_directory: Path) -> None:
    destination = get_staged_path(path, source_directory)
    destination.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(path, destination)


def write_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def build_api_reference() -> str:
    """Return a mkdocstrings directive for each exported name."""
    sections = []
    for module in (toolcrib, toolcrib.testing):
        sections.append(f"\n## {module.__name__}\n")
        for name in module.__all__:
            options = json.dumps(OPTIONS_BY_NAME.get(name, {}))
            sections.append(f"\n::: {module.__name__}.{name}\n    options: {options}\n")
            if name == "CallContext":  # The type of its `record`, which is not exported.
                sections.append("\n::: toolcrib.context.CallRecord\n")
    return "".join(sections)


def build_command_reference() -> str:
    """Return a section with the `--help` output of each command."""
    sections = []
    for name in cli.COMMANDS:
        parsers = [cli.build_parser(name)]
        for action in parsers[0]._actions:
            if isinstance(action, argparse._SubParsersAction):
                parsers += action.choices.values()
        help_text = "\n".join(parser.format_help() for parser in parsers)
        sections.append(f"\n## toolcrib {name}\n\n```text\n{help_text}```\n")
    return "".join(sections)


if __name__ == "__main__":
    os.environ.update(COLUMNS="84", PYTHON_COLORS="0")  # argparse would follow the terminal.
    stage_sources(Path(sys.argv[1]))
