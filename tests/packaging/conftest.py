import shutil
import sys

import pytest
from pathspec import GitIgnoreSpec

from tests.packaging.helpers import create_environment, run_command, run_uv, write_local_files
from tests.support import ROOT


@pytest.fixture(scope="session")
def checkout(tmp_path_factory):
    """A copy of the project, with local settings and state files added."""
    ignored = GitIgnoreSpec.from_lines([".git", *(ROOT / ".gitignore").read_text().splitlines()])

    def list_ignored_names(_directory, names):
        return [name for name in names if ignored.match_file(f"{name}/")]

    directory = shutil.copytree(
        ROOT, tmp_path_factory.mktemp("checkout") / "project", ignore=list_ignored_names
    )
    write_local_files(directory)
    return directory


@pytest.fixture(scope="session")
def dist_directory(checkout, tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_uv("build", "--python", sys.executable, "--wheel", "--sdist", "--out-dir", directory, checkout)
    return directory


@pytest.fixture(scope="session")
def wheel(dist_directory):
    [path] = dist_directory.glob("*.whl")
    return path


@pytest.fixture(scope="session")
def installed_python(wheel, tmp_path_factory):
    """An interpreter with the wheel and no extras."""
    return create_environment(
        tmp_path_factory.mktemp("installed"), wheel, "-c", ROOT / "requirements-dev.txt"
    )


@pytest.fixture(scope="session")
def new_apps(installed_python, tmp_path_factory):
    """The parent directory of a `full` and a `minimal` app. Copy one before you run it."""
    directory = tmp_path_factory.mktemp("apps")
    run_command(installed_python, "-m", "toolcrib", "new", "full", cwd=directory)
    run_command(installed_python, "-m", "toolcrib", "new", "minimal", "--minimal", cwd=directory)
    return directory


@pytest.fixture(params=["full", "minimal"])
def new_app(request, new_apps, tmp_path):
    return shutil.copytree(new_apps / request.param, tmp_path / "my app" / request.param)
