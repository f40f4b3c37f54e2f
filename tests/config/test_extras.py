import tomllib

from packaging.requirements import Requirement

from tests.support import ROOT
from toolcrib.config.extras import PACKAGES


def test_the_package_lists_match_pyproject():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    assert {
        extra: tuple(Requirement(requirement).name for requirement in requirements)
        for extra, requirements in extras.items()
        if requirements
    } == PACKAGES


def test_nothing_tells_a_user_to_install_toolcrib_by_name():
    paths = [
        ROOT / "README.md",
        *ROOT.glob("docs/*.md"),
        *ROOT.glob("toolcrib/**/*.py"),
        *ROOT.glob("examples/*.py"),
    ]
    assert [path.name for path in paths if "toolcrib[" in path.read_text("utf-8")] == ["extras.py"]
