"""Selects the project files that form the template of a new app.

hatch_build.py runs this file to build the wheel, so it imports only the standard library.
"""

from fnmatch import fnmatchcase
from pathlib import Path

WHEEL_DIRECTORY = "toolcrib/app-template"
WORKFLOW_PATH = ".github/workflows/release.yml"

MINIMAL_PATTERNS = [
    WORKFLOW_PATH,
    ".dockerignore",
    ".funcignore",
    ".gitignore",
    ".python-version",
    ".vscode/mcp.json",
    "Dockerfile",
    "azure.yaml",
    "host.json",
    "infra/**/*",
    "local.settings.sample.json",
    "requirements.txt",
    "schemas/*.schema.json",
    "tests/tools/test_identity.py",
    "tools/__init__.py",
    "tools/identity.py",
]
FULL_PATTERNS = [
    *MINIMAL_PATTERNS,
    "function_app.py",
    "release/plan.yaml",
    "schemas/contract.json",
    "tests/support/__init__.py",
    "tests/support/backend.py",
    "tests/tools/*.py",
    "tools/**/*",
]

# Case-insensitive patterns of local files, in addition to those in .gitignore.
_LOCAL_FILE_PATTERNS = [
    ".*",
    *("*local.settings*", "*.env", "*.env.*", "*.publishsettings"),
    *("*.db", "*.db[-.]*", "*.sqlite*"),
    *("*.key", "*.pem", "*.pfx", "*.p12"),
    *("*.bak", "*.orig", "*.old", "*.swp", "*~"),
]


def get_root() -> Path:
    """Return the template's directory: inside the installed package, or else the source checkout."""
    package_parent = Path(__file__).parents[3]
    packaged_template = package_parent / WHEEL_DIRECTORY
    return packaged_template if packaged_template.is_dir() else package_parent


def find_files(directory: Path, patterns: list[str]) -> dict[str, Path]:
    """Find the files that match glob patterns. A wildcard never matches local settings, state or caches.

    Args:
        directory: The directory to search.
        patterns: Glob patterns, relative to `directory`.

    Returns:
        The path of each file, by its POSIX path relative to `directory`.
    """
    lines = (get_root() / ".gitignore").read_text(encoding="utf-8-sig").lower().splitlines()
    ignored = [line.strip().strip("/") for line in lines if not line.startswith(("#", "!"))]
    ignored += _LOCAL_FILE_PATTERNS
    paths = {}
    for pattern in patterns:
        for path in sorted(directory.glob(pattern)):
            name = path.relative_to(directory).as_posix()
            parts = name.lower().split("/")
            is_local = "*" in pattern and any(fnmatchcase(part, glob) for part in parts for glob in ignored)
            if path.is_file() and not is_local:
                paths[name] = path
    return paths
