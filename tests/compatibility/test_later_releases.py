"""The current release reads rows that have unknown fields, and preserves those fields."""

from contextlib import closing

import pytest

from tests.compatibility import scenario
from tests.compatibility.driver import Driver
from tests.compatibility.later_release import add_fields_to_rows, read_rows

UNKNOWN_FIELDS = {"added_later": {"value": 1}}


@pytest.fixture
def driver(backend, ledger):
    with closing(Driver(backend())) as driver:
        yield driver


def test_operations_with_unknown_fields_complete_once(driver, ledger):
    *_, task = driver.run_steps(scenario.SETUP_STEPS)
    add_fields_to_rows(driver, data=UNKNOWN_FIELDS, extensions=UNKNOWN_FIELDS)
    ledger.write_text("")
    driver.client.advance(180)

    scenario.assert_operations_complete_once(driver.run_steps, task["task_id"], ledger)


def test_a_decided_and_consumed_approval_keeps_unknown_fields(driver):
    driver.call(*scenario.PENDING)
    add_fields_to_rows(driver, data=UNKNOWN_FIELDS, extensions=UNKNOWN_FIELDS)

    driver.approve("INV-1")
    driver.call(*scenario.PENDING)

    [row] = read_rows(driver, "approval-")
    assert row.data["state"] == "used"
    assert UNKNOWN_FIELDS.items() <= row.data.items()
    assert UNKNOWN_FIELDS.items() <= row.data["caller"].items()
    assert UNKNOWN_FIELDS.items() <= row.extensions.items()


def test_a_started_task_and_its_escalated_claim_keep_unknown_fields(driver, monkeypatch):
    driver.call(*scenario.TASK)
    add_fields_to_rows(driver, data=UNKNOWN_FIELDS, extensions=UNKNOWN_FIELDS)
    monkeypatch.setenv("BACKEND_FAILS", "1")

    driver.finish()

    [task], [claim] = read_rows(driver, "task-"), read_rows(driver, "action-")
    assert task.data["runs"] == 1
    assert claim.data["escalated"]
    for row in (task, claim):
        assert UNKNOWN_FIELDS.items() <= row.data.items()
        assert UNKNOWN_FIELDS.items() <= row.extensions.items()
