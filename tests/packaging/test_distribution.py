"""The wheel, the sdist and a git URL."""

import shutil
import sys
import tarfile
from zipfile import ZipFile

from tests.packaging.helpers import find_files_with_secret, read_files, run_command, run_uv
from tests.support import skip_unless

USER_CODE = '''
from decimal import Decimal
from typing import assert_type

import azure.functions as func

from toolcrib import Approval, Caller, Suite, register
from toolcrib.testing import Client

suite = Suite("billing")


@suite.tool(effect="write", same_action=["invoice"], approval=Approval(role="approve"))
async def credit(invoice: str, amount: Decimal, caller: Caller) -> Decimal:
    """Credit an invoice."""
    return amount


@suite.resource("invoices://{number}")
def invoice(number: str) -> bytes:
    return number.encode()


@suite.prompt()
def explain(topic: str = "fees") -> str:
    return topic


async def use(caller: Caller) -> None:
    assert_type(await credit("INV-1", Decimal(1), caller=caller), Decimal)
    assert_type(invoice(number="1"), bytes)
    assert_type(explain(), str)
    assert_type(Client(suite).call("credit").text, str)
    # Strict mypy fails on an unused `type: ignore` comment.
    await credit("INV-1", "1", caller)  # type: ignore[arg-type]
    suite.tool(effect="erase")  # type: ignore[call-overload]
    suite.tool(effect="write", retries=2)  # type: ignore[call-overload]


register(func.FunctionApp(), suite)
'''


def read_wheel(wheel):
    with ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def create_app_from(requirement, directory):
    """Return the files that `toolcrib new` writes when installed from `requirement`."""
    site = directory / "site"
    run_uv("pip", "install", "--python", sys.executable, "--no-deps", "--target", site, requirement)
    run_command(sys.executable, "-m", "toolcrib", "new", "app", cwd=directory, env={"PYTHONPATH": str(site)})
    return read_files(directory / "app")


def test_the_wheel_has_its_marker_pages_and_licence_and_one_top_level_package(wheel):
    files = read_wheel(wheel)
    info = "-".join(wheel.name.split("-")[:2]) + ".dist-info"

    assert {name.split("/")[0] for name in files} == {"toolcrib", info}
    assert files.keys() >= {
        "toolcrib/py.typed",
        "toolcrib/console/templates/base.html",
        "toolcrib/release/qualify/report.html",
        "toolcrib/app-template/function_app.py",
    }
    assert b"The toolcrib authors" in files[f"{info}/licenses/LICENSE"]


def test_no_local_file_is_packaged(dist_directory, wheel):
    with tarfile.open(next(dist_directory.glob("*.tar.gz"))) as sdist:
        sources = {member.name: sdist.extractfile(member).read() for member in sdist if member.isfile()}

    assert find_files_with_secret(sources | read_wheel(wheel)) == []


def test_an_app_vendors_the_wheel_that_created_it(wheel, new_apps):
    def read_package_files(path):
        return {
            name: data for name, data in read_wheel(path).items() if not name.endswith(("WHEEL", "RECORD"))
        }

    assert read_package_files(new_apps / "full/vendor" / wheel.name) == read_package_files(wheel)


def test_the_sdist_creates_the_same_app(dist_directory, new_apps, tmp_path):
    assert create_app_from(next(dist_directory.glob("*.tar.gz")), tmp_path) == read_files(new_apps / "full")


def test_a_git_url_creates_the_same_app(checkout, new_apps, tmp_path):
    skip_unless(shutil.which("git"), "git is not on PATH.")
    repository = shutil.copytree(checkout, tmp_path / "repository")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        run_command(*git, *command, cwd=repository)

    assert create_app_from(f"git+{repository.as_uri()}", tmp_path) == read_files(new_apps / "full")


def test_an_editable_install_creates_the_same_app(checkout, new_apps, tmp_path):
    site = tmp_path / "site"
    run_uv(
        "pip", "install", "--python", sys.executable, "--no-deps", "--target", site, "--editable", checkout
    )
    assert not (site / "toolcrib").exists()
    script = "import sys; sys.path[:0] = sys.argv[1:]; from toolcrib.cli import main; main(['new', 'app'])"
    run_command(sys.executable, "-B", "-c", script, site, checkout, cwd=tmp_path)

    assert read_files(tmp_path / "app") == read_files(new_apps / "full")


def test_user_code_keeps_its_signatures(installed_python, tmp_path):
    (tmp_path / "billing.py").write_text(USER_CODE)
    mypy = [sys.executable, "-m", "mypy", "--strict", "--python-executable", installed_python]

    assert "Success" in run_command(*mypy, "billing.py", cwd=tmp_path)
