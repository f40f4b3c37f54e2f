"""How ./release-0.1.0 was written: `python -m tests.compatibility.write_fixtures`.

Every file but plan.yaml is the output of commit 7a75ecf. Never regenerate them to make a test pass.
"""

import json
import shutil
import tempfile
import time
from base64 import b64encode
from pathlib import Path

from azure.data.tables import TableClient
from azure.storage.queue import QueueClient

from tests.compatibility import scenario
from tests.compatibility.driver import APP_DIRECTORY
from tests.compatibility.scenario import FIXTURE_DIRECTORY, SETUP_STEPS
from tests.support import build_python_command
from tests.support.azurite import run_azurite
from tests.support.server import ENDPOINT, run_process


def run_setup_steps(release_directory, environment):
    *_, task = scenario.run_steps_on_first_release(release_directory, SETUP_STEPS, environment)
    return {"written_at": time.time(), "task_id": task["task_id"]}


def write_json(name, document):
    (FIXTURE_DIRECTORY / name).write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def write_sqlite_store(release_directory, environment):
    path = release_directory / "state.db"
    write_json("sqlite.json", run_setup_steps(release_directory, environment | {"TOOLCRIB_STATE": str(path)}))
    shutil.copyfile(path, FIXTURE_DIRECTORY / "store.sqlite")


def write_table_dump(release_directory, environment):
    with run_azurite() as connection:
        account = {"TOOLCRIB_STATE": "azure", "AzureWebJobsStorage": connection}
        dump = run_setup_steps(release_directory, environment | account)
        with TableClient.from_connection_string(connection, "toolcrib") as table:
            dump["entities"] = [
                {
                    name: {"base64": b64encode(value).decode()} if isinstance(value, bytes) else value
                    for name, value in entity.items()
                }
                for entity in table.list_entities()
            ]
        with QueueClient.from_connection_string(connection, "toolcrib-tasks") as queue:
            dump["task_messages"] = [message.content for message in queue.peek_messages(32)]
    write_json("tables.json", dump)


def write_release_files(release_directory, environment):
    app = shutil.copytree(APP_DIRECTORY, release_directory / "app")
    environment = environment | {"PYTHONPATH": str(release_directory)}
    command = build_python_command("-m", "toolcrib", "serve", app, "--port", 0)
    with run_process(command, env=environment, cwd=release_directory) as server:
        environment["CANDIDATE_URL"] = url = server.wait_for(ENDPOINT)[1]
        for arguments in (
            ["freeze", url, "--output", FIXTURE_DIRECTORY / "contract.json"],
            ["qualify", FIXTURE_DIRECTORY / "plan.yaml", "--output", "evidence"],
        ):
            scenario.run_first_release(release_directory, ["-m", "toolcrib", *arguments], environment)
    shutil.copyfile(release_directory / "evidence/evidence.json", FIXTURE_DIRECTORY / "evidence.json")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        release_directory = scenario.extract_first_release(Path(directory))
        for write in (write_sqlite_store, write_table_dump, write_release_files):
            write(release_directory, {"BEFORE_UPGRADE": "1", "LEDGER": str(release_directory / "ledger.txt")})
