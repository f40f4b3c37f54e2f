"""The files beside the code that Azure, VS Code and the installers read."""

import json
import re
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import toolcrib
from tests.support import ROOT
from tests.support.deployment import is_deployed

PYTHON_VERSIONS = ["3.14", "3.15"]


def read_file(name):
    return (ROOT / name).read_text(encoding="utf-8")


def read_project_table():
    return tomllib.loads(read_file("pyproject.toml"))["project"]


def parse_requirements(python, lines):
    """Return the specifiers in `lines` that apply to this Python version on Linux, by name."""
    platform = {"python_version": python, "python_full_version": f"{python}.0", "sys_platform": "linux"}
    requirements = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {
        canonicalize_name(requirement.name): requirement.specifier
        for requirement in requirements
        if requirement.marker is None or requirement.marker.evaluate(platform)
    }


def read_pins(python, file):
    pins = {}
    for name, specifiers in parse_requirements(python, read_file(file).splitlines()).items():
        [specifier] = specifiers
        assert specifier.operator == "==", f"{name} is not pinned in {file}"
        pins[name] = specifier.version
    return pins


def test_host_json_has_the_packages_name_and_version():
    mcp = json.loads(read_file("host.json"))["extensions"]["mcp"]

    assert (mcp["serverName"], mcp["serverVersion"]) == (read_project_table()["name"], toolcrib.__version__)


def test_sample_settings_run_python_on_azurite():
    values = json.loads(read_file("local.settings.sample.json"))["Values"]

    assert values["FUNCTIONS_WORKER_RUNTIME"] == "python"
    assert values["AzureWebJobsStorage"] == "UseDevelopmentStorage=true"


@pytest.mark.parametrize("name", ["function_app.py", "host.json", "requirements.txt", "toolcrib", "tools"])
def test_the_apps_files_are_deployed(shipped_app, name):
    assert (shipped_app / name).exists()


def test_a_suite_may_have_its_own_docs_and_scripts():
    assert is_deployed("tools/runbooks/docs/restart.md")
    assert is_deployed("tools/runbooks/scripts/restart.py")


@pytest.mark.parametrize(
    "name",
    ["local.settings.json", ".env", ".toolcrib", ".git", ".venv", ".venv-3.15", "node_modules", "tests"],
)
def test_secrets_local_state_and_tools_are_not_deployed(name):
    assert not is_deployed(name)


def test_secrets_and_local_state_are_not_committed():
    assert {"local.settings.json", ".env", ".toolcrib/"} <= set(read_file(".gitignore").split())


def test_vs_code_reaches_the_local_host():
    server = json.loads(read_file(".vscode/mcp.json"))["servers"]["toolcrib-local"]

    assert server == {"type": "http", "url": "http://localhost:7071/runtime/webhooks/mcp"}


def test_vs_code_prompts_for_the_azure_key_and_sends_it_only_over_https():
    text = read_file(".vscode/mcp.json")
    inputs = {entry["id"]: entry for entry in json.loads(text)["inputs"]}
    server = json.loads(text)["servers"]["toolcrib-azure"]

    assert set(re.findall(r"\$\{input:(.+?)\}", text)) == inputs.keys()
    assert server["url"].startswith("https://")
    assert server["headers"] == {"x-functions-key": "${input:toolcrib-key}"}
    assert inputs["toolcrib-key"]["password"] is True


@pytest.mark.parametrize("python", PYTHON_VERSIONS)
def test_the_pins_satisfy_pyproject(python):
    base = read_project_table()["dependencies"]
    extras = [line for lines in read_project_table()["optional-dependencies"].values() for line in lines]

    for file, expected_lines in {"requirements.txt": base, "requirements-dev.txt": base + extras}.items():
        pins = read_pins(python, file)
        for name, specifier in parse_requirements(python, expected_lines).items():
            assert name in pins, f"{file} lacks {name}. Run scripts/lock."
            assert specifier.contains(pins[name]), f"{file} has the wrong {name}. Run scripts/lock."


@pytest.mark.parametrize("python", PYTHON_VERSIONS)
def test_azure_installs_the_tested_versions_and_never_toolcrib_itself(python):
    deployed = read_pins(python, "requirements.txt")

    assert deployed.items() <= read_pins(python, "requirements-dev.txt").items()
    assert "toolcrib" not in deployed


def test_lock_files_name_no_registry():
    packages = json.loads(read_file("package-lock.json"))["packages"]

    assert [name for name, package in packages.items() if "resolved" in package] == []
    assert "://" not in read_file("requirements.txt") + read_file("requirements-dev.txt")
