"""Edge cases of restart_job: lost responses, unrelated executions, and a command's environment and output."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.backend import Backend, reset_connection, respond, stall, throttle
from tests.tools.tasks import finish_task
from toolcrib import HttpClient
from toolcrib.testing import Client
from tools import operations
from tools.operations import backends
from tools.operations.config import load_config, read_config

JOB = "/subscriptions/s/resourceGroups/g/providers/Microsoft.App/jobs/export"
START = f"POST {JOB}/start"
CONFIG_TEMPLATE = """
[environments.staging]
allow_restarts = true
time_zone = "UTC"
windows = [{{ start = "00:00", end = "24:00" }}]
[environments.staging.jobs.export]
{job}
"""


@pytest.fixture
def azure():
    with Backend() as server:
        server.on(f"GET {JOB}", respond({"properties": {"configuration": {"triggerType": "Manual"}}}))
        yield server


@pytest.fixture
def build_client(azure, tmp_path):
    def build(job=f'resource_id = "{JOB}"', timeout=30):
        path = tmp_path / "operations.toml"
        path.write_text(CONFIG_TEMPLATE.format(job=job))
        overrides = {
            load_config: read_config(path),
            backends.resource_manager: HttpClient(azure.url, timeout=timeout),
        }
        return Client(operations.suite, roles=["operations.write"], overrides=overrides)

    return build


def build_executions_page(*seconds_from_now, **fields):
    times = {f"run{seconds}": datetime.now(UTC) + timedelta(seconds=seconds) for seconds in seconds_from_now}
    value = [
        {"name": name, "properties": {"startTime": started_at.isoformat()}}
        for name, started_at in times.items()
    ]
    return respond({"value": value, **fields})


def set_time(client, now):
    client.server.overrides[backends.current_time] = now


def request_restart(client, **overrides):
    return client.call(
        "restart_job", **{"environment": "staging", "job_id": "export", "reason": "Stuck."} | overrides
    )


def run_approved_restart(client):
    client.approve(request_restart(client))
    return finish_task(client, request_restart(client))


def get_error_code(result):
    return result.error and result.error["error"]


@pytest.mark.parametrize(
    ("step", "status", "execution"),
    [
        (respond({"name": "export-1"}), "started", "export-1"),
        (respond(), "started", None),
        (respond(status=202, headers={"Location": "/poll"}), "accepted", None),
    ],
)
def test_an_approved_restart_starts_the_job_once(build_client, azure, step, status, execution):
    azure.on(START, step)
    client = build_client()
    assert run_approved_restart(client).data == {"status": status, "execution": execution, "output": None}
    assert get_error_code(request_restart(client, reason="In other words.")) == "DUPLICATE_CALL"
    assert len(azure.requests) == 1


def test_after_ten_minutes_another_restart_needs_its_own_approval(build_client, azure):
    azure.on(START, respond({"name": "export-1"}), respond({"name": "export-2"}))
    client = build_client()
    run_approved_restart(client)
    client.advance(540)
    assert get_error_code(request_restart(client)) == "DUPLICATE_CALL"
    client.advance(120)
    assert get_error_code(request_restart(client)) == "APPROVAL_REQUIRED"
    assert len(azure.requests) == 1
    assert run_approved_restart(client).data["execution"] == "export-2"


@pytest.mark.parametrize(
    ("step", "expected_code"), [(respond(status=403), "FORBIDDEN"), (throttle(9), "RATE_LIMITED")]
)
def test_a_start_that_azure_refuses_blocks_nothing(build_client, azure, step, expected_code):
    azure.on(START, step, respond({"name": "export-1"}))
    client = build_client()
    assert get_error_code(run_approved_restart(client)) == expected_code
    assert run_approved_restart(client).data["status"] == "started"


def test_after_a_timeout_the_execution_is_found_on_a_later_page(build_client, azure):
    azure.on(START, stall())
    client = build_client(timeout=1)
    assert get_error_code(run_approved_restart(client)) == "OUTCOME_UNKNOWN"
    azure.on(f"GET {JOB}/executions", build_executions_page(-3600, nextLink=f"{azure.url}/more?skip=1"))
    azure.on("GET /more", build_executions_page(0, -7200))
    assert get_error_code(request_restart(client)) == "DUPLICATE_CALL"
    assert [sent.method for sent in azure.requests].count("POST") == 1


@pytest.mark.parametrize(
    "listing",
    [
        respond(status=403),
        respond({}),
        respond({"value": [{"name": "starting"}]}),
        build_executions_page(nextLink="/more"),
    ],
)
def test_an_incomplete_list_settles_nothing(build_client, azure, listing):
    azure.on(START, reset_connection)
    azure.on("*", listing)
    client = build_client()
    run_approved_restart(client)
    client.advance(3600)
    set_time(client, datetime.now(UTC) + timedelta(hours=1))
    assert get_error_code(request_restart(client)) == "OUTCOME_UNKNOWN"


def test_a_later_execution_is_not_attributed_to_the_attempt(build_client, azure):
    azure.on(START, reset_connection)
    client = build_client()
    run_approved_restart(client)
    azure.on(f"GET {JOB}/executions", build_executions_page(600))
    set_time(client, datetime.now(UTC) + timedelta(minutes=16))
    assert get_error_code(request_restart(client)) == "OUTCOME_UNKNOWN"


def build_python_command(source, *arguments):
    return f"command = {json.dumps(['{python}', '-c', source, *arguments])}\n"


def test_a_command_runs_without_a_shell(build_client):
    text = "$HOME %PATH% * ; echo two"
    assert (
        run_approved_restart(build_client(build_python_command("import sys; print(sys.argv[1])", text))).data[
            "output"
        ]
        == text
    )


def test_a_command_sees_only_the_settings_named_for_it(build_client, monkeypatch):
    hidden = {"TOOLCRIB_DEV_SECRET", "AZUREWEBJOBSSTORAGE", "IDENTITY_HEADER"}
    for name in [*hidden, "EXPORT_REGION"]:
        monkeypatch.setenv(name, "test-value")
    client = build_client(
        build_python_command("import os; print(*os.environ)") + 'pass_settings = ["EXPORT_REGION"]'
    )
    visible_names = set(run_approved_restart(client).data["output"].split())
    assert {"EXPORT_REGION", "OPERATIONS_ATTEMPT_ID"} <= visible_names
    assert not visible_names & hidden


@pytest.mark.parametrize("ending", ["", "print('.' * 3990)", "exit(1)"])
def test_a_setting_that_a_command_prints_is_masked(build_client, monkeypatch, caplog, ending):
    monkeypatch.setenv("EXPORT_LOGIN", "plain-words-nobody-could-spot")
    source = f"import os; print('Using', os.environ['EXPORT_LOGIN']); {ending}"
    result = run_approved_restart(
        build_client(build_python_command(source) + 'pass_settings = ["EXPORT_LOGIN"]')
    )
    assert get_error_code(result) == ("OUTCOME_UNKNOWN" if "exit" in ending else None)
    assert "spot" not in result.text + caplog.text
