"""Release 0.1.0, taken from git's history, serves from a store that the current release wrote."""

from contextlib import closing

import pytest

from tests.compatibility import scenario
from tests.compatibility.driver import Driver
from tests.compatibility.later_release import add_fields_to_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first_release_directory(tmp_path_factory):
    return scenario.extract_first_release(tmp_path_factory.mktemp("release"))


def test_the_first_release_completes_operations_of_the_current_release_once(
    first_release_directory, backend, ledger
):
    environment = backend()
    with closing(Driver(environment)) as driver:
        *_, task = driver.run_steps(scenario.SETUP_STEPS)
        add_fields_to_rows(driver, extensions={"added_later": [1]})
    ledger.write_text("")

    def run_steps(steps):
        return scenario.run_steps_on_first_release(
            first_release_directory, steps, environment, clock_offset=180
        )

    scenario.assert_operations_complete_once(run_steps, task["task_id"], ledger)
