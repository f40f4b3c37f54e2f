"""The app as it is deployed: the project without the paths in .funcignore."""

import shutil
from pathlib import Path

from pathspec import GitIgnoreSpec

from tests.support import ROOT

IGNORED = GitIgnoreSpec.from_lines((ROOT / ".funcignore").read_text(encoding="utf-8").splitlines())


def is_deployed(relative_path):
    return not IGNORED.match_file(relative_path)


def copy_deployed_files(destination):
    def is_excluded(path):
        suffix = "/" if path.is_dir() else ""
        return not is_deployed(path.relative_to(ROOT).as_posix() + suffix)

    def list_excluded(directory, names):
        return [name for name in names if is_excluded(Path(directory, name))]

    return shutil.copytree(ROOT, destination, ignore=list_excluded)
