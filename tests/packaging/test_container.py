"""The Dockerfile, without a Docker engine: what it would copy, and its command on loopback."""

import json
import os
import re
import shutil
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
from pathspec import GitIgnoreSpec

from tests.packaging.helpers import (
    create_environment,
    find_files_with_secret,
    read_files,
    run_command,
    write_local_files,
)
from tests.support import ROOT, skip_unless
from tests.support.server import ENDPOINT, run_process

DOCKERFILE_INSTRUCTIONS = re.findall(r"(?m)^([A-Z]+) (.+)$", (ROOT / "Dockerfile").read_text())


def read_build_context(context):
    """Return the files that COPY would include. Docker anchors each pattern; git needs a leading slash."""
    lines = (context / ".dockerignore").read_text().splitlines()
    ignored = GitIgnoreSpec.from_lines(f"/{line}" for line in lines if line and not line.startswith("#"))
    return {name: content for name, content in read_files(context).items() if not ignored.match_file(name)}


@pytest.fixture(scope="module")
def image(checkout, tmp_path_factory):
    """The app's directory and interpreter after the equivalent of COPY and RUN, without USER."""
    directory = tmp_path_factory.mktemp("image")
    for name, content in read_build_context(checkout).items():
        (directory / "app" / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / "app" / name).write_bytes(content)
    python = create_environment(directory / "python", "-r", "requirements.txt", cwd=directory / "app")
    run_command(python, "-m", "compileall", "-q", ".", cwd=directory / "app")
    return directory / "app", python


@pytest.fixture
def start_container(image, tmp_path):
    skip_unless(shutil.which("sh"), "There is no sh.")
    app, python = image
    settings = {
        "PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}",
        "TOOLCRIB_PUBLIC_URL": "https://tools.example.com/",
        "TOOLCRIB_STATE": str(tmp_path / "state.db"),
        "TOOLCRIB_KEY": "secret",
    }
    command = [*json.loads(dict(DOCKERFILE_INSTRUCTIONS)["ENTRYPOINT"]), "--host", "127.0.0.1", "--port", "0"]
    return lambda omitted_setting=None: run_process(
        command, cwd=app, env={name: value for name, value in settings.items() if name != omitted_setting}
    )


def get_ping_status(url, **headers):
    headers |= {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    try:
        with urlopen(Request(url, b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}', headers), timeout=30):
            return 200
    except HTTPError as error:
        with error:
            return error.code


def test_the_image_runs_as_non_root_and_sets_no_toolcrib_variable():
    assert int(dict(DOCKERFILE_INSTRUCTIONS)["USER"]) > 0
    assert not any("TOOLCRIB" in text for name, text in DOCKERFILE_INSTRUCTIONS if name in ("ENV", "ARG"))


def test_no_settings_or_state_are_copied(checkout):
    assert find_files_with_secret(read_build_context(checkout)) == []


def test_a_new_apps_image_gets_the_wheel_that_its_requirements_name(new_app, wheel):
    write_local_files(new_app)
    files = read_build_context(new_app)
    assert {"requirements.txt", "function_app.py", f"vendor/{wheel.name}"} <= files.keys()
    assert find_files_with_secret(files) == []


def test_the_container_checks_the_host_and_key_and_exits_cleanly(start_container):
    with start_container() as server:
        url = server.wait_for(ENDPOINT)[1]
        assert get_ping_status(f"{url}?code=secret", Host="tools.example.com") == 200
        assert get_ping_status(url, Host="tools.example.com") == 401
        assert get_ping_status(f"{url}?code=secret", Host="other.example.com") == 403
    assert server.process.returncode == 0


@pytest.mark.parametrize("setting", ["TOOLCRIB_PUBLIC_URL", "TOOLCRIB_STATE", "TOOLCRIB_KEY"])
def test_the_container_does_not_start_without_a_required_setting(start_container, setting):
    with start_container(omitted_setting=setting) as server:
        assert server.process.wait(30) != 0
        server.wait_for(setting, stream="stderr")


def test_the_dev_container_prepares_the_environment_that_the_scripts_use():
    container = json.loads((ROOT / ".devcontainer/devcontainer.json").read_text())
    assert (ROOT / container["postCreateCommand"].split()[0]).is_file()
    assert (
        container["image"]
        .partition(":")[2]
        .startswith(dict(DOCKERFILE_INSTRUCTIONS)["FROM"].partition(":")[2].split("-")[0])
    )
