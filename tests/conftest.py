import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ROOT
from tests.support.deployment import copy_deployed_files
from tests.support.issuer import Issuer

SLOW_DIRECTORIES = {"cli", "e2e", "examples", "infra", "packaging", "proof", "release/qualify"}

settings.register_profile(
    "toolcrib", derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("toolcrib")

# Removed before collection, because test modules build apps as they are imported.
for name in [name for name in os.environ if name.upper().startswith("TOOLCRIB_")]:
    del os.environ[name]

os.environ["AGENT_FRAMEWORK_USER_AGENT_DISABLED"] = "true"  # Disables Agent Framework's telemetry.


@pytest.fixture(scope="session")
def shipped_app(tmp_path_factory):
    """A directory with only the deployed files, which exclude local settings and state."""
    return copy_deployed_files(tmp_path_factory.mktemp("shipped") / "app")


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer


@pytest.fixture(autouse=True)
def _restore_settings():
    """Loading an app copies its local.settings.json into the environment. Undo that after each test."""
    original_environment = dict(os.environ)
    yield
    for name in os.environ.keys() - original_environment.keys():
        if name.upper().startswith("TOOLCRIB_"):
            del os.environ[name]


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="deselect the tests marked slow")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        directory = item.path.parent.relative_to(ROOT / "tests").as_posix()
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        uses_azurite = "azurite" in item.fixturenames or parameters.get("backend") == "tables"
        if directory in SLOW_DIRECTORIES or uses_azurite:
            item.add_marker(pytest.mark.slow)
    if config.getoption("fast"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def fail_if_skipped_in_ci(report):
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        _path, _line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"Nothing may be skipped when CI=true. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_if_skipped_in_ci((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_if_skipped_in_ci((yield))
