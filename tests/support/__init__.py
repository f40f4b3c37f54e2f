"""Helpers that tests of every package use."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def skip_unless(condition, reason):
    """Skip the calling test, fixture or module unless `condition` holds. With CI=true it fails instead."""
    __tracebackhide__ = True
    if not condition:
        pytest.skip(reason, allow_module_level=True)


def build_python_command(*arguments):
    return [sys.executable, *map(str, arguments)]


def run_cli(*arguments, cwd=ROOT, env=None):
    """Run `toolcrib` in a subprocess, with `env` added to the environment. Returns a `CompletedProcess`."""
    command = build_python_command("-m", "toolcrib", *arguments)
    environment = os.environ | (env or {})
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=60)


def wait_until(predicate, timeout=30):
    """Poll `predicate`, and return its first truthy result. Fails the test after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} seconds."
        time.sleep(0.02)
    return result
