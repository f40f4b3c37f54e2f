"""The current release reads the data of release 0.1.0, and completes its pending operations once."""

import json
import shutil
import time
from base64 import b64decode
from contextlib import closing

import pytest
from azure.data.tables import TableClient
from azure.storage.queue import QueueClient

from tests.compatibility.driver import APP_DIRECTORY, Driver
from tests.compatibility.scenario import FIXTURE_DIRECTORY, UNKNOWN, assert_operations_complete_once
from tests.support.azurite import create_store
from tests.support.probes import serve_tool
from tests.support.server import serve
from toolcrib.cli import main
from toolcrib.release.evidence import Evidence, find_evidence_problems
from toolcrib.release.plan_loader import load_plan


def read_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text(encoding="utf-8"))


def restore_sqlite_store(request, tmp_path):
    path = shutil.copyfile(FIXTURE_DIRECTORY / "store.sqlite", tmp_path / "state.db")
    return {"TOOLCRIB_STATE": str(path)}, read_fixture("sqlite.json")


def restore_table_dump(request, tmp_path):
    connection = request.getfixturevalue("azurite")
    dump = read_fixture("tables.json")
    with TableClient.from_connection_string(connection, "toolcrib") as table:
        table.create_table()
        for entity in dump["entities"]:
            binary = {name: b64decode(each["base64"]) for name, each in entity.items() if type(each) is dict}
            table.create_entity(entity | binary)
    with QueueClient.from_connection_string(connection, "toolcrib-tasks") as queue:
        queue.create_queue()
        for message in dump["task_messages"]:
            queue.send_message(message)
    return {"TOOLCRIB_STATE": "azure", "AzureWebJobsStorage": connection}, dump


@pytest.mark.parametrize(
    "restore", [restore_sqlite_store, pytest.param(restore_table_dump, marks=pytest.mark.slow)]
)
def test_stored_operations_complete_once(restore, request, tmp_path, ledger):
    environment, metadata = restore(request, tmp_path)
    with closing(Driver(environment, metadata["written_at"] + 180 - time.time())) as driver:
        assert_operations_complete_once(driver.run_steps, metadata["task_id"], ledger)


def test_stored_evidence_loads_without_loss_and_matches_its_plan_and_contract(monkeypatch):
    stored = read_fixture("evidence.json")
    monkeypatch.setenv("CANDIDATE_URL", stored["endpoint"])

    evidence = Evidence.load(FIXTURE_DIRECTORY / "evidence.json")

    assert evidence.passed
    assert evidence.model_dump(mode="json", exclude_unset=True) == stored
    assert evidence.plan_digest == load_plan(FIXTURE_DIRECTORY / "plan.yaml").digest
    assert list(find_evidence_problems(load_plan(FIXTURE_DIRECTORY / "plan.yaml"), evidence)) == []
    assert evidence.contract_digest == read_fixture("contract.json")["digest"]


@pytest.mark.slow
def test_the_stored_plan_and_contract_find_only_the_upgrade_steps(tmp_path, monkeypatch, ledger):
    environment = {"TOOLCRIB_STATE": str(tmp_path / "state.db")}
    with serve(APP_DIRECTORY, env=environment) as server:
        monkeypatch.setenv("CANDIDATE_URL", server.url)
        exit_code = main(["qualify", str(FIXTURE_DIRECTORY / "plan.yaml"), "--output", str(tmp_path)])

    evidence = Evidence.load(tmp_path / "evidence.json")
    assert exit_code == 1
    assert [check.id for check in evidence.checks if check.is_blocking] == ["diff/declared"]
    assert {change.id.rpartition(".")[2] for change in evidence.changes} == {"same_action"}
    assert evidence.baseline_digest == read_fixture("contract.json")["digest"]


def test_a_stored_unknown_outcome_blocks_its_call_after_the_signature_changes(request, tmp_path):
    async def pay(invoice: str, amount: int, reason: str = "None given.", fee: int = 0) -> str:
        """Pay an invoice."""
        return "paid"

    environment, _ = restore_sqlite_store(request, tmp_path)
    client = serve_tool(pay, name="pay", effect="write", same_action=["invoice", "amount", "fee"])
    client.server.store = create_store(environment)

    assert client.call("pay", **UNKNOWN[1]).error_code == "OUTCOME_UNKNOWN"
    assert client.call("pay", invoice="INV-3", amount=31).text == "paid"
