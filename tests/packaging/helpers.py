"""Runs commands in virtual environments that are isolated from this checkout."""

import os
import shutil
import subprocess
import sys

from tests.support import build_python_command

SECRET = "the builder's" + " own secret"
LOCAL_FILES = [
    ".env",
    ".env.local",
    ".azure/dev/.env",
    ".toolcrib/state.db",
    "local.settings.json",
    "state.db",
    "tools/.env",
    "tools/local.settings.json",
    "tools/orders/.toolcrib/state.db",
    "tools/orders/__pycache__/old.pyc",
    "infra/.env",
    "toolcrib/local.settings.prod.json",
    "infra/local.settings.json.bak",
]


def run_command(*command, cwd=None, env=None):
    """Assert that the command succeeds, and return its stdout."""
    environment = {**os.environ, "PYTHONPATH": "", "UV_PYTHON_DOWNLOADS": "never", **(env or {})}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # uv compiles no bytecode, so each run would recompile.
    process = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=110
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_uv(*arguments, cwd=None):
    return run_command(*build_python_command("-m", "uv", "--system-certs", "--quiet", *arguments), cwd=cwd)


def create_environment(directory, *requirements, cwd=None):
    """Create a virtual environment, and return its interpreter."""
    run_uv("venv", "--python", sys.executable, directory)
    run_uv("pip", "install", "--python", directory, *requirements, cwd=cwd)
    return shutil.which("python", path=directory / ("Scripts" if os.name == "nt" else "bin"))


def write_local_files(directory):
    for name in LOCAL_FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(SECRET)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def find_files_with_secret(files):
    return [name for name, content in files.items() if SECRET.encode() in content]
