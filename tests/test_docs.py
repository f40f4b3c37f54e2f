"""The documentation's examples run, and its lists and paths match the code. scripts/docs checks the links."""

import doctest
import re
import shlex
import subprocess
import sys
import tomllib
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader

import pytest

import toolcrib
import toolcrib.testing
from tests.support import ROOT
from tests.support.server import serve
from toolcrib import ErrorCode, Suite, cli
from toolcrib.testing import Client

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def read_page(path):
    return (ROOT / path).read_text(encoding="utf-8")


def find_code_blocks(path):
    """Return the info string and the content of each fenced block."""
    return re.findall(r"^```(.*)\n((?s:.*?))^```", read_page(path), re.MULTILINE)


def find_examples(path):
    return [content for info, content in find_code_blocks(path) if info == "python"]


def find_table_names(path, column):
    """Return the names in backticks in one column of a page's tables."""
    rows = [line.split("|")[1:] for line in read_page(path).splitlines() if line.startswith("|")]
    return [name for row in rows for name in re.findall(r"`(\w+)`", row[column])]


@pytest.mark.parametrize("page", [page for page in PAGES if find_examples(page)], ids=lambda page: page.name)
def test_examples_run(page, monkeypatch):
    module = module_from_spec(spec_from_loader("example", SourceFileLoader("example", str(page))))
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.chdir(ROOT)
    for example in find_examples(page):
        exec(compile(example, str(page), "exec"), vars(module))
    for name, value in list(vars(module).items()):
        if name.startswith("test_"):
            value()
        elif isinstance(value, Suite):
            assert Client(value).tools()


class TutorialShell:
    """Runs the tutorial's commands in `directory`, with this interpreter."""

    def __init__(self, directory):
        self.directory = directory
        self.approval_id = None

    def write_file(self, title, content):
        name, _, continued = title.partition(" ")
        with (self.directory / name).open("a" if continued else "w", encoding="utf-8") as file:
            file.write(content)

    def run_command(self, command):
        """Return the command's standard output."""
        program, *arguments = [self.approval_id if word == "ID" else word for word in shlex.split(command)]
        if program == "cd":
            self.directory /= arguments[0]
            return ""
        if program == "cat":
            return (self.directory / arguments[0]).read_text(encoding="utf-8")
        if arguments[0] == "serve":
            with serve(self.directory, *arguments[1:]) as server:
                server.wait_for(r"/api/approvals\S+\n")
            return server.stdout
        process = subprocess.run(
            [sys.executable, "-m", program, *arguments], cwd=self.directory, capture_output=True, text=True
        )
        assert process.returncode == int(process.stdout.startswith('{"error"')), process
        if arguments == ["approvals", "list"]:
            self.approval_id = process.stdout.split()[0]
        return process.stdout


@pytest.mark.slow
def test_the_tutorial_gives_the_output_that_it_shows(tmp_path):
    shell = TutorialShell(tmp_path)
    for info, content in find_code_blocks("docs/tutorial.md"):
        if title := re.fullmatch(r'python title="(.+)"', info):
            shell.write_file(title[1], content)
        elif info == "console":
            for step in re.split(r"^\$ ", content, flags=re.MULTILINE)[1:]:
                command, _, expected = step.partition("\n")
                actual = shell.run_command(command)
                is_match = doctest.OutputChecker().check_output(
                    expected.strip(), actual.strip(), doctest.ELLIPSIS
                )
                assert is_match, (command, actual)

    assert (tmp_path / "billing/credits.txt").read_text(encoding="utf-8") == "INV-1001 20\n"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_source_paths_exist(page):
    text = read_page(page)
    paths = [page.parent / target for target in re.findall(r"\]\((?!https?:)([^)#]+)", text)]
    paths += [ROOT / path for path in re.findall(r"`((?:toolcrib|tests|scripts)/[\w/.]+)`", text)]
    if page.name == "tutorial.md":
        paths.remove(ROOT / "tests/tools/test_billing.py")  # The reader creates it.
    assert [path for path in paths if not path.exists()] == []


@pytest.mark.parametrize("index", ["README.md", "docs/zensical.toml"])
def test_every_page_is_indexed(index):
    indexed = set(re.findall(r"docs/([\w-]+\.md)", read_page(index)))
    assert indexed == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_the_api_page_lists_the_exported_names():
    assert sorted(find_table_names("docs/api.md", 1)) == sorted(toolcrib.__all__ + toolcrib.testing.__all__)


def test_the_command_page_lists_the_commands():
    assert sorted(find_table_names("docs/commands.md", 0)) == sorted(cli.COMMANDS)


def test_the_error_page_lists_the_codes():
    assert sorted(find_table_names("docs/errors.md", 0)) == sorted(ErrorCode)


def test_the_architecture_page_lists_the_packages_in_import_order():
    layers = tomllib.loads(read_page("pyproject.toml"))["tool"]["importlinter"]["contracts"][0]["layers"]
    expected = [name for layer in reversed(layers) for name in layer.split(" | ") if name != "__main__"]
    assert find_table_names("docs/architecture.md", 0) == expected


def test_the_settings_page_lists_the_settings_that_are_read():
    def find_setting_names(paths):
        return {name for path in paths for name in re.findall(r"\bTOOLCRIB_[A-Z_]+", path.read_text("utf-8"))}

    source_paths = (ROOT / "toolcrib").rglob("*.py")
    assert find_setting_names(source_paths) == find_setting_names([ROOT / "docs/settings.md"])
