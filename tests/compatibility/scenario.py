"""Pending operations that one release stores and another must complete exactly once."""

import io
import json
import os
import shutil
import subprocess
import tarfile
from pathlib import Path

from tests.support import ROOT, build_python_command, skip_unless

FIRST_RELEASE_COMMIT = "7a75ecf"
FIXTURE_DIRECTORY = Path(__file__).with_name("release-0.1.0")

PENDING = ["refund", {"invoice": "INV-1", "amount": "12.50", "reason": "Arrivé cassé."}]
APPROVED = ["refund", {"invoice": "INV-2", "amount": "5", "reason": "Late."}]
UNKNOWN = ["pay", {"invoice": "INV-3", "amount": "30"}]
KEYED = ["pay", {"invoice": "INV-4", "amount": "40", "reason": "Due."}]
UNKNOWN_REMINDER = ["remind", {"invoice": "INV-5", "text": "Please pay."}]
FINISHED_REMINDER = ["remind", {"invoice": "INV-6", "text": "Please pay."}]
TASK = ["close_month", {"month": "2026-12", "note": "Year end."}]
DISABLED = ["close_account", {"account": "A-1"}]

SETUP_STEPS = [
    ["call", *PENDING],
    ["call", *APPROVED],
    ["approve", "INV-2"],
    ["call_with_failure", *UNKNOWN],
    ["call", *KEYED, "key-1"],
    ["call_with_failure", *UNKNOWN_REMINDER],
    ["call", *FINISHED_REMINDER],
    ["call", "set_note", {"key": "Zoë/1", "text": "Prefers e-mail."}],
    ["disable", "close_account"],
    ["call", *TASK],
]


def extract_first_release(output_directory):
    """Write the package of release 0.1.0 from git's history. Skips the test if that is absent."""
    skip_unless(shutil.which("git"), "git is not installed")
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE_COMMIT, "toolcrib"], cwd=ROOT, capture_output=True
    )
    skip_unless(archive.returncode == 0, f"this checkout lacks commit {FIRST_RELEASE_COMMIT}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(output_directory)
    return output_directory


def run_first_release(package_directory, arguments, environment):
    """Run Python with release 0.1.0 as `toolcrib`, and return its stdout."""
    environment = {**os.environ, **environment, "PYTHONPATH": str(package_directory)}
    process = subprocess.run(
        build_python_command(*arguments),
        cwd=package_directory,
        env=environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_steps_on_first_release(package_directory, steps, environment, clock_offset=0):
    arguments = [Path(__file__).with_name("driver.py"), json.dumps(steps), clock_offset]
    return json.loads(run_first_release(package_directory, arguments, environment))


def assert_operations_complete_once(run_steps, task_id, ledger):
    """`run_steps` runs a list of driver steps on a store where SETUP_STEPS ran three minutes earlier."""
    steps_and_results = [
        (["list_pending"], [{"invoice": "INV-1", "amount": "12.5", "reason": "Arrivé cassé."}]),
        (["call", *PENDING], "APPROVAL_REQUIRED"),
        (["approve", "INV-1"], None),
        (["call", *PENDING], {"result": "refund INV-1 12.50"}),
        (["call", *PENDING], "DUPLICATE_CALL"),
        (["call", *APPROVED], {"result": "refund INV-2 5"}),
        (["call", *APPROVED], "DUPLICATE_CALL"),
        (["list_history"], ["used", "used"]),
        (["call", *UNKNOWN], "OUTCOME_UNKNOWN"),
        (["settle", "INV-3", True], None),
        (["call", *UNKNOWN], "DUPLICATE_CALL"),
        (["call", *KEYED, "key-1"], {"result": "pay INV-4 40"}),
        (["call", *KEYED], "DUPLICATE_CALL"),
        (["call", "pay", {"invoice": "INV-9", "amount": "1"}, "key-1"], "IDEMPOTENCY_CONFLICT"),
        (["call", *UNKNOWN_REMINDER], "OUTCOME_UNKNOWN"),
        (["settle", "INV-5", False], None),
        (["call", *UNKNOWN_REMINDER], {"result": "remind INV-5"}),
        (["call", *FINISHED_REMINDER], "DUPLICATE_CALL"),
        (["call", *DISABLED], "TOOL_DISABLED"),
        (["call", "get_notes", {}], {"Zoë/1": {"text": "Prefers e-mail."}}),
        (["call", *TASK], "IN_PROGRESS"),
        (["finish"], None),
        (["finish"], None),
        (["call", *TASK], "DUPLICATE_CALL"),
    ]
    steps = [step for step, _ in steps_and_results]
    *results, task = run_steps([*steps, ["call", "get_task", {"task_id": task_id}]])

    for (step, expected), result in zip(steps_and_results, results, strict=True):
        actual = result.get("error", result) if isinstance(result, dict) else result
        assert actual == expected, f"{step} returned {result}"
    assert task["state"] == "succeeded"
    assert task["result"] == {"result": "close 2026-12"}
    executions = ledger.read_text(encoding="utf-8").splitlines()
    assert executions == ["refund INV-1 12.50", "refund INV-2 5", "remind INV-5", "close 2026-12"]
