"""`toolcrib new`, and the apps that it creates."""

import ast
import errno
import json
import re
import shutil
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest
import yaml
from pathspec import GitIgnoreSpec

import toolcrib
from tests.packaging.helpers import (
    create_environment,
    find_files_with_secret,
    read_files,
    run_command,
    write_local_files,
)
from tests.support import ROOT
from tests.support.server import ENDPOINT, run_process
from tests.support.worker import start_worker
from toolcrib.cli import main
from toolcrib.cli.scaffold import template

CONSTRAINTS_PATH = ROOT / "requirements-dev.txt"


@pytest.fixture(scope="module")
def developer_python(new_apps, tmp_path_factory):
    """An interpreter with the packages that the app's README installs."""
    requirements = ["-r", "requirements-dev.txt", "-c", CONSTRAINTS_PATH, "pip"]
    return create_environment(tmp_path_factory.mktemp("developer"), *requirements, cwd=new_apps / "full")


def build_deployment_zip(app):
    """Add local files to `app`, and return the path of the zip that would be deployed."""
    write_local_files(app)
    ignored = GitIgnoreSpec.from_lines((app / ".funcignore").read_text().splitlines())
    with ZipFile(app.with_suffix(".zip"), "w") as archive:
        for name in read_files(app):
            if not ignored.match_file(name):
                archive.write(app / name, name)
    return app.with_suffix(".zip")


def test_every_part_of_the_template_exists():
    assert [pattern for pattern in template.FULL_PATTERNS if not template.find_files(ROOT, [pattern])] == []


def test_a_new_app_is_served_unmodified_and_passes_its_release_plan(
    new_app, installed_python, developer_python
):
    with run_process(
        [installed_python, "-m", "toolcrib", "serve", "--dev", "--port", "0"], cwd=new_app
    ) as server:
        url = server.wait_for(ENDPOINT)[1]
        command = [developer_python, "-m", "toolcrib"]
        run_command(*command, "qualify", "release/plan.yaml", cwd=new_app, env={"CANDIDATE_URL": url})
        assert "up to date" in run_command(*command, "freeze", "--check", url, cwd=new_app)
    assert ("Tools: 1," in server.stdout) == (new_app.name == "minimal")


def test_a_new_apps_own_tests_pass(new_app, developer_python):
    summary = run_command(developer_python, "-m", "pytest", "-q", cwd=new_app).splitlines()[-1]
    assert re.match(r"\d+ passed in", summary)


def test_a_new_app_imports_only_public_names(new_apps):
    for path in new_apps.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("toolcrib"):
                assert node.module in ("toolcrib", "toolcrib.testing"), path
                public = toolcrib.__all__ if node.module == "toolcrib" else None
                assert public is None or {alias.name for alias in node.names} <= set(public), path


def test_the_minimal_app_does_not_mention_the_example_suites(new_apps):
    mcp = json.loads((new_apps / "minimal/host.json").read_text())["extensions"]["mcp"]
    assert mcp["instructions"].startswith("A failed call")


def test_toolcrib_is_required_only_by_path(new_app, wheel):
    lines = [line for path in new_app.glob("requirements*.txt") for line in path.read_text().splitlines()]
    requirements = {line for line in lines if "toolcrib" in line and not line.startswith("#")}
    assert requirements == {f"./vendor/{wheel.name}"}


def test_the_workflow_runs_only_what_an_app_has(new_apps, wheel):
    jobs = yaml.safe_load((new_apps / "minimal" / template.WORKFLOW_PATH).read_text())["jobs"]
    commands = {name: [step["run"] for step in job["steps"] if "run" in step] for name, job in jobs.items()}
    install = "pip install -r requirements-dev.txt"

    assert commands.pop("test") == [install, "pytest"]
    for first, *others in commands.values():
        assert first == f'{install} "./vendor/{wheel.name}[foundry]"'
        assert not re.search("scripts/|pip install", "".join(others))


def test_pip_installs_the_vendored_wheel_and_then_needs_no_index_for_an_extra(new_apps, developer_python):
    pip = [developer_python, "-m", "pip"]
    run_command(*pip, "uninstall", "--yes", "toolcrib")
    run_command(
        *pip, "install", "--no-index", "--no-compile", "-r", "requirements-dev.txt", cwd=new_apps / "full"
    )

    assert "already satisfied: toolcrib" in run_command(*pip, "install", "--no-index", "toolcrib[azure]")


def test_the_zip_contains_the_app_and_no_local_settings_or_state(new_app):
    with ZipFile(build_deployment_zip(new_app)) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}

    assert find_files_with_secret(files) == []
    top_level = {name.split("/")[0] for name in files} - {"README.md", "schemas"}
    assert top_level == {"function_app.py", "host.json", "requirements.txt", "tools", "vendor"}


def test_the_zip_runs_in_microsofts_worker_with_only_its_requirements(new_app, tmp_path, monkeypatch):
    site = tmp_path / "wwwroot"
    shutil.unpack_archive(build_deployment_zip(new_app), site)
    requirements = ["-r", "requirements.txt", "-c", CONSTRAINTS_PATH, "azure-functions-runtime"]
    monkeypatch.setattr(sys, "executable", create_environment(tmp_path / "azure", *requirements, cwd=site))
    frozen = json.loads((new_app / "schemas/contract.json").read_text())

    with start_worker(site, env={"PYTHONPATH": ""}) as worker:
        for tool in frozen["tools"]:
            assert worker.find_trigger(toolName=tool["name"])
        response = worker.invoke({"name": "whoami", "arguments": {}}, toolName="whoami")
        assert "tenant_id" in response
        if new_app.name == "full":
            assert json.loads(worker.request("health").text) == {"status": "ok"}


def test_an_existing_empty_directory_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["new", ".", "--minimal"]) == 0
    assert Path("function_app.py").is_file()


@pytest.mark.parametrize(
    ("target", "message"), [(".", "not empty: it contains .notes"), (".notes", "is a file")]
)
def test_existing_content_is_rejected_and_preserved(tmp_path, capsys, target, message):
    (tmp_path / ".notes").write_text("mine")

    assert main(["new", str(tmp_path / target)]) == 2
    assert message in capsys.readouterr().err
    assert read_files(tmp_path) == {".notes": b"mine"}


@pytest.mark.parametrize("target", [".", "apps/first"])
@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failure_removes_all_created_files(tmp_path, monkeypatch, capsys, target, failure):
    real_open = Path.open

    def open_or_fail(path, mode="r", *arguments, **options):
        if path.suffix == ".whl":
            raise failure
        return real_open(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_or_fail)
    assert main(["new", str(tmp_path / target)]) == (1 if isinstance(failure, OSError) else 130)
    assert ("No space left" in capsys.readouterr().err) == isinstance(failure, OSError)
    assert list(tmp_path.iterdir()) == []
