import dataclasses
import re
import shlex
import subprocess

import yaml

from tests.support import ROOT
from tests.support.bicep import compile_template, find_program
from toolcrib.cli import build_parser
from toolcrib.release.candidate import CandidateResult

WORKFLOW_PATH = ROOT / ".github" / "workflows" / "release.yml"
JOBS = yaml.safe_load(WORKFLOW_PATH.read_bytes())["jobs"]
STEPS = [step for job in JOBS.values() for step in job["steps"]]
SHELL_SCRIPT = "\n".join(step.get("run", "") for step in STEPS)


def test_actionlint_finds_nothing():
    process = subprocess.run(
        [find_program("actionlint"), WORKFLOW_PATH], capture_output=True, text=True, timeout=60
    )

    assert (process.returncode, process.stdout) == (0, "")


def test_no_expression_is_interpolated_into_a_shell_script():
    assert "azd provision" in SHELL_SCRIPT
    assert "${{" not in SHELL_SCRIPT


def test_nothing_runs_until_it_is_configured_and_each_job_depends_on_the_previous():
    assert "vars.AZURE_CLIENT_ID != ''" in JOBS["test"]["if"]
    assert [job.get("needs") for job in JOBS.values()] == [None, "test", "candidate"]
    assert not [job for job in JOBS.values() if re.search(r"always|cancelled|failure", job.get("if", ""))]


def test_the_real_commands_accept_the_workflows_arguments():
    command_lines = [
        shlex.split(line) for line in re.findall(r"^toolcrib ([^>\n]+)", SHELL_SCRIPT, re.MULTILINE)
    ]

    assert [name for name, *_ in command_lines] == ["freeze", "candidate", "qualify", "promote"]
    for name, *arguments in command_lines:
        assert build_parser(name).parse_known_args(arguments)[1] == []
    assert set(re.findall(r"\\\(\.(\w+)\)", SHELL_SCRIPT)) < {
        field.name for field in dataclasses.fields(CandidateResult)
    }


def test_the_workflow_passes_every_parameter_and_reads_only_real_outputs():
    [deploy_step] = [step for step in STEPS if step.get("id") == "deploy"]
    parameters = set(re.findall(r"\$\{(\w+)", (ROOT / "infra" / "main.parameters.json").read_text("utf-8")))

    assert parameters - deploy_step["env"].keys() == {"FOUNDRY_CLIENT_ID"}  # A hook sets it.
    assert set(re.findall(r"get-value (\w+)", SHELL_SCRIPT)) < compile_template()[0]["outputs"].keys()
