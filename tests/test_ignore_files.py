"""Local secrets stay out of the package, the image and git, under each tool's own matching rules."""

import re
import shutil
import subprocess

import pytest
from pathspec import GitIgnoreSpec

from tests.support import ROOT, skip_unless
from tests.support.deployment import is_deployed

SECRET_NAMES = [
    "local.settings.json",
    "local.settings.prod.json",
    "local.settings.json.bak",
    "local.settings.json~",
    "local.settings - Copy.json",
    "local.prod.settings.json",
    "Copy of local.settings.json",
    "prod.local.settings.json",
    "Local.Settings.json",
    ".local.settings.json.swp",
    ".env",
    ".env.production",
    ".envrc",
    "prod.env",
    "prod.env.bak",
    ".azure/shop/.env",
    ".toolcrib/state.db.key",
    "state.db",
    "state.db-wal",
    "state.db.key",
    "shop.db.key",
]
SECRET_PATHS = [directory + name for directory in ("", "tools/", "tools/orders/") for name in SECRET_NAMES]
APP_PATHS = [
    "function_app.py",
    "host.json",
    "requirements.txt",
    ".openapi-cache/shop.json",
    "toolcrib/config/settings.py",
    "toolcrib/release/diff.py",
    "tools/local_settings.py",
    "tools/environment.py",
    "tools/runbooks/docs/restart.md",
    "vendor/toolcrib-0.1.0-py3-none-any.whl",
    "release_notes.py",
    "infrastructure/__init__.py",
    "distribution.py",
]


def read_patterns(name):
    lines = (ROOT / name).read_text("utf-8").splitlines()
    return [line for line in lines if line and not line.startswith("#")]


def is_published_by_core_tools(path):
    """Its GitIgnoreParser matches a prefix from the root, and a wildcard needs at least one character."""
    matches = []
    for pattern in read_patterns(".funcignore"):
        literal = re.escape(pattern.removeprefix("!").removeprefix("/"))
        if re.match(literal.replace(r"\*\*", ".+").replace(r"\*", "[^/]+"), path):
            matches.append(pattern)
    return not matches or any(pattern.startswith("!") for pattern in matches)


def is_copied_by_docker(path):
    """Docker anchors every pattern at the root."""
    spec = GitIgnoreSpec.from_lines(
        re.sub(r"^!?", r"\g<0>/", pattern) for pattern in read_patterns(".dockerignore")
    )
    return not spec.match_file(path)


@pytest.mark.parametrize("is_included", [is_deployed, is_published_by_core_tools, is_copied_by_docker])
def test_secrets_are_excluded_and_the_app_is_not(is_included):
    assert [path for path in SECRET_PATHS if is_included(path)] == []
    assert [path for path in APP_PATHS if not is_included(path)] == []


def test_git_ignores_secrets_and_keeps_the_sample_settings(tmp_path):
    skip_unless(shutil.which("git"), "git is not on PATH.")
    shutil.copy(ROOT / ".gitignore", tmp_path)
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    paths = [*SECRET_PATHS, *APP_PATHS, "local.settings.sample.json"]
    command = ["git", "check-ignore", "-z", "--stdin"]
    process = subprocess.run(command, cwd=tmp_path, input="\0".join(paths), capture_output=True, text=True)

    assert process.stdout.split("\0")[:-1] == SECRET_PATHS
