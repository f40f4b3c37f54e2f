import json
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.support.backend import Backend, reserve_unreachable_url, reset_connection, respond, stall
from tests.tools.tasks import finish_task
from toolcrib import HttpClient
from toolcrib.testing import Client, ProtocolError
from tools.operations import backends, health, suite

JOB = "/subscriptions/s/resourceGroups/g/providers/Microsoft.App/jobs/export"
STAGING = """
[environments.staging]
allow_restarts = true
time_zone = "UTC"
windows = [{ start = "00:00", end = "24:00" }]
[environments.staging.jobs.nightly-export]
"""
CONTAINER_JOB = f'{STAGING}resource_id = "{JOB}"'
RESTART = {"environment": "staging", "job_id": "nightly-export", "reason": "--help; it timed out"}


@pytest.fixture
def azure():
    with Backend() as backend:
        yield backend


@pytest.fixture
def build_client(azure, tmp_path, monkeypatch):
    """A client of the suite on this TOML, or on the shipped file. Azure is always the loopback one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPERATIONS_FILE", raising=False)

    def build_client(toml=None, now=None, roles=("operations.write",)):
        if toml is not None:
            (tmp_path / "mine.toml").write_text(toml, encoding="utf-8-sig", newline="\r\n")
            monkeypatch.setenv("OPERATIONS_FILE", str(tmp_path / "mine.toml"))
        azure_client = HttpClient(azure.url)
        overrides = {backends.resource_manager: azure_client, backends.search_service: azure_client}
        return Client(suite, roles=roles, overrides=overrides | ({backends.current_time: now} if now else {}))

    return build_client


def run_approved_restart(client):
    client.approve(client.call("restart_job", **RESTART))
    return finish_task(client, client.call("restart_job", **RESTART))


def build_python_job(code, extra_toml=""):
    return f"{STAGING}command = {json.dumps(['{python}', '-c', code])}\n{extra_toml}"


def set_time(client, now):
    client.server.overrides[backends.current_time] = now


def test_the_shipped_walk_through_runs_the_job_once(build_client, azure):
    client, log = build_client(), Path(".toolcrib/sample-job.log")
    best = client.call("search_runbooks", query="exports are failing").data["runbooks"][0]
    assert "restart `nightly-export`" in client.read(best["uri"])

    approval_error = client.call("restart_job", **RESTART)
    assert not log.exists()
    client.approve(approval_error)
    submission = client.call("restart_job", **RESTART)
    assert not log.exists()
    output = finish_task(client, submission).data["output"]
    assert "This is run 1" in output
    assert "No real job was restarted." in output
    assert client.call("restart_job", **RESTART | {"reason": "again"}).error["error"] == "DUPLICATE_CALL"
    assert len(log.read_text().splitlines()) == 1
    assert azure.requests == []


def test_an_unconfigured_service_is_not_found(build_client):
    assert build_client().call("get_service_status", service="checkout").error["error"] == "NOT_FOUND"


def test_the_shipped_files_commented_examples_are_valid(build_client):
    text = (ROOT / "tools/operations/operations.toml").read_text().replace('folder = "runbooks"', "")
    client = build_client(re.sub(r"(?m)^# (\[|\w+ = )", r"\1", text))
    assert client.call("get_change_window", environment="staging").data["is_open"]
    assert "checkout, orders-db" in client.call("get_service_status", service="other").error["hint"]


def test_the_triage_prompt_names_only_tools_that_exist(build_client):
    client = build_client()
    (message,) = client.prompt("incident_triage", symptom="No report\ntoday")
    assert "> No report\n> today" in message["content"]["text"]
    assert set(re.findall(r"\b[a-z]+_[a-z_]+", message["content"]["text"])) <= client.tools().keys()


@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"environment": "production"}, "FORBIDDEN"),
        ({"environment": "moon"}, "NOT_FOUND"),
        ({"environment": "Staging"}, "INVALID_ARGUMENT"),
        ({"job_id": "other"}, "NOT_FOUND"),
    ],
)
def test_a_restart_outside_the_file_is_refused_before_approval(build_client, change, code):
    assert build_client().call("restart_job", **RESTART | change).error["error"] == code


def test_a_restart_needs_the_role(build_client):
    assert "operations.write" in build_client(roles=()).call("restart_job", **RESTART).error["message"]


def test_a_window_that_closes_after_approval_stops_the_restart(build_client, azure):
    client = build_client(
        CONTAINER_JOB.replace("24:00", "02:00"), now=datetime(2027, 1, 4, 1, 59, tzinfo=UTC)
    )
    client.approve(client.call("restart_job", **RESTART))
    set_time(client, datetime(2027, 1, 4, 2, tzinfo=UTC))
    assert "2027-01-05T00:00" in client.call("restart_job", **RESTART).error["hint"]
    assert azure.requests == []


def test_a_window_that_closes_while_the_task_is_queued_stops_the_restart(build_client, azure):
    client = build_client(
        CONTAINER_JOB.replace("24:00", "02:00"), now=datetime(2027, 1, 4, 1, 59, tzinfo=UTC)
    )
    client.approve(client.call("restart_job", **RESTART))
    submission = client.call("restart_job", **RESTART)
    set_time(client, datetime(2027, 1, 4, 2, tzinfo=UTC))
    assert finish_task(client, submission).error["error"] == "PRECONDITION_FAILED"
    assert azure.requests == []
    set_time(client, datetime(2027, 1, 5, tzinfo=UTC))
    assert client.call("restart_job", **RESTART).error["error"] == "APPROVAL_REQUIRED"


def test_restarts_that_are_forbidden_while_the_task_is_queued_do_not_run(
    build_client, azure, tmp_path, monkeypatch
):
    client = build_client(CONTAINER_JOB)
    client.approve(client.call("restart_job", **RESTART))
    submission = client.call("restart_job", **RESTART)
    (tmp_path / "redeployed.toml").write_text(CONTAINER_JOB.replace("true", "false"))
    monkeypatch.setenv("OPERATIONS_FILE", str(tmp_path / "redeployed.toml"))
    assert finish_task(client, submission).error["error"] == "FORBIDDEN"
    assert azure.requests == []


def test_a_window_across_midnight_is_reported_in_its_time_zone(build_client):
    client = build_client(now=datetime(2027, 1, 8, 0, 30, tzinfo=UTC))
    window = client.call("get_change_window", environment="production").data
    assert (window["is_open"], window["closes_at"]) == (True, "2027-01-08T02:00:00+01:00")
    assert window["next_opens_at"] == "2027-01-09T08:00:00+01:00"


def test_other_spellings_of_days_times_and_zones_are_read(build_client):
    toml = CONTAINER_JOB.replace('start = "00:00"', 'days = ["TUESDAY"], start = 09:30:00')
    client = build_client(toml.replace("UTC", "asia/tokyo"), now=datetime(2027, 1, 4, tzinfo=UTC))
    window = client.call("get_change_window", environment="staging").data
    assert window["next_opens_at"] == "2027-01-05T09:30:00+09:00"


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ('"UTC"', '"Paris"', "environments.staging.time_zone, write an IANA time zone"),
        ('time_zone = "UTC"', "", "environments.staging.time_zone, add this key"),
        ("24:00", "10pm", 'windows (item 1).end, write a time from "00:00"'),
        ("24:00", "00:00", "differ from `end`"),
        ("{ start", '{ day = ["Mon"], start', "`day` is not a key here; use days, start, end"),
        ("{ start", '{ days = ["Mon-Fri"], start', "write one day"),
        ("nightly-export", "Export", "jobs.Export, write the name in lower-case"),
        (f'resource_id = "{JOB}"', 'command = "run it"', "command, write a list"),
        (f'resource_id = "{JOB}"', "", "give either `command` or `resource_id`"),
        ("jobs/export", "jobs/export/..", "resource_id, write it like"),
        ("true", "yes", "line 3"),
        ("[environments.staging]", 'runbooks.folder = ""\n[environments.staging]', "folder, write a value"),
    ],
)
def test_an_invalid_value_names_the_key_and_the_fix(build_client, old, new, expected_message):
    error = (
        build_client(CONTAINER_JOB.replace(old, new)).call("get_change_window", environment="staging").error
    )
    assert error["error"] == "MISCONFIGURED"
    assert expected_message in error["message"]


def test_runbooks_are_read_as_people_save_them(build_client, tmp_path):
    files = {
        "Sub Dir/Disk Full.MD": (
            b"\xef\xbb\xbf---\r\ntitle: 'Disk: full'\r\ntags: [zebra]\r\n---\r\nalpha\r\n"
        ),
        "sub-dir/disk_full.md": b"# Another\nbravo",
        "磁盘.md": "磁盘已满".encode(),
        "old.md": "café".encode("utf-16"),
        "empty.md": b"\r\n",
        ".git/hidden.md": b"zebra",
    }
    for name, content in files.items():
        (tmp_path / "books" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "books" / name).write_bytes(content)
    client = build_client('runbooks.folder = "books"')

    expected = {"zebra": ("Disk: full", "alpha"), "bravo": ("Another", "# Another\nbravo")}
    for query, (title, text) in (expected | {"已满": ("磁盘", "磁盘已满")}).items():
        result = client.call("search_runbooks", query=query).data
        (match,) = result["runbooks"]
        assert re.fullmatch("runbooks://[a-z0-9-]+", match["uri"])
        assert (match["title"], client.read(match["uri"])) == (title, text)
    assert result["unreadable"] == ["empty.md: it is empty.", "old.md: it is not UTF-8. Save it as UTF-8."]
    with pytest.raises(ProtocolError):
        client.read("runbooks://..%2Fmine.toml")


def test_runbooks_can_come_from_ai_search(build_client, azure):
    document = {"id": "QQ==", "title": "Disk", "content": "Free some space."}
    azure.on("POST /indexes/books/docs/search", respond({"value": [document]}), respond(status=403))
    azure.on("GET /indexes/books/docs/QQ%3D%3D", respond(document))
    client = build_client(f'[runbooks.azure_search]\nendpoint = "{azure.url}"\nindex = "books"')

    (match,) = client.call("search_runbooks", query="read-only -disk").data["runbooks"]
    assert azure.requests[0].json() == {"search": "read-only \\-disk", "top": 3, "select": "id,title,content"}
    assert client.read(match["uri"]) == "Free some space."
    assert client.call("search_runbooks", query="disk").error["error"] == "FORBIDDEN"


def test_a_long_search_key_is_in_the_path_of_its_uri(build_client, azure):
    document = {"id": "aHR0cHM6Ly9_-" * 70, "title": "Disk", "content": "Free some space."}
    azure.on("POST /indexes/books/docs/search", respond({"value": [document]}))
    azure.on(f"GET /indexes/books/docs/{document['id']}", respond(document))
    client = build_client(f'[runbooks.azure_search]\nendpoint = "{azure.url}"\nindex = "books"')
    (match,) = client.call("search_runbooks", query="disk").data["runbooks"]
    assert match["uri"] == f"runbooks://index/{document['id']}"
    assert client.read(match["uri"]) == "Free some space."


@pytest.mark.parametrize(
    ("step", "status"),
    [
        (respond("ok"), "available"),
        (respond("Degraded"), "degraded"),
        (respond({"status": "DOWN"}), "unavailable"),
        (respond(status=503), "unavailable"),
        (respond(status=401), "unknown"),
        (reset_connection, "unreachable"),
    ],
)
def test_each_response_of_a_health_url_maps_to_a_status(build_client, azure, step, status):
    azure.on("/healthz", step)
    client = build_client(f'services.shop.health_url = "{azure.url}/healthz?code=secret"')
    result = client.call("get_service_status", service="shop")
    assert result.data["status"] == status
    assert "secret" not in result.text


def test_a_stalled_or_stopped_service_is_unreachable(build_client, azure, monkeypatch):
    monkeypatch.setattr(health, "PROBE_TIMEOUT_SECONDS", 0.05)
    azure.on("*", stall())
    with reserve_unreachable_url() as url:
        client = build_client(f'services.a.health_url = "{azure.url}"\nservices.b.health_url = "{url}"')
        assert {client.call("get_service_status", service=s).data["status"] for s in "ab"} == {"unreachable"}


def test_an_unavailable_resource_is_a_result_but_a_failed_request_is_an_error(build_client, azure):
    report = respond({"properties": {"availabilityState": "Unavailable", "summary": "It is stopped."}})
    azure.on(
        f"{JOB}/providers/Microsoft.ResourceHealth/availabilityStatuses/current", report, reset_connection
    )
    client = build_client(f'services.db.resource_id = "{JOB}"')
    assert client.call("get_service_status", service="db").data["status"] == "unavailable"
    assert client.call("get_service_status", service="db").error["error"] == "UNAVAILABLE"


def test_a_command_sees_neither_secrets_nor_the_models_text(build_client, monkeypatch):
    monkeypatch.setenv("SHOP_KEY", "sesame")
    monkeypatch.setenv("EXPORT_REGION", "north")
    code = "import os, sys; print(sys.argv, 'SHOP_KEY' in os.environ, os.environ['EXPORT_REGION'])"
    result = run_approved_restart(build_client(build_python_job(code, 'pass_settings = ["EXPORT_REGION"]')))
    assert result.data["output"] == "['-c'] False north"


def test_only_the_end_of_a_commands_output_is_kept(build_client):
    output = run_approved_restart(build_client(build_python_job("print('x' * 5_000_000, 'done')"))).data[
        "output"
    ]
    assert output.endswith("x done")
    assert len(output) <= 4000


def test_a_command_that_cannot_start_has_no_effect(build_client):
    client = build_client(STAGING + 'command = ["{folder}/absent"]')
    assert "could not be started" in run_approved_restart(client).error["message"]
    assert client.call("restart_job", **RESTART).error["error"] == "APPROVAL_REQUIRED"


@pytest.mark.parametrize(
    ("toml", "cause"),
    [
        (build_python_job("raise SystemExit(3)"), "ended with exit code 3"),
        (
            build_python_job("import time; time.sleep(60)", "timeout_seconds=0.1"),
            "was stopped after 0.1 seconds",
        ),
    ],
)
def test_a_command_that_fails_or_times_out_blocks_the_action(build_client, caplog, toml, cause):
    client = build_client(toml)
    assert run_approved_restart(client).error["error"] == "OUTCOME_UNKNOWN"
    assert cause in caplog.text
    client.advance(3600)
    assert client.call("restart_job", **RESTART).error["error"] == "OUTCOME_UNKNOWN"


@pytest.mark.parametrize(
    ("step", "status", "execution"),
    [(respond({"name": "export-a1"}), "started", "export-a1"), (respond(status=202), "accepted", None)],
)
def test_a_container_job_is_started_with_no_body(build_client, azure, step, status, execution):
    azure.on(f"POST {JOB}/start", step)
    run = run_approved_restart(build_client(CONTAINER_JOB)).data
    assert (run["status"], run.get("execution")) == (status, execution)
    assert [(sent.body, sent.query) for sent in azure.requests] == [(b"", {"api-version": ["2024-03-01"]})]


@pytest.mark.parametrize(
    ("starts", "trigger", "minutes_later", "code"),
    [
        ([-3600, 5], "Manual", 1, "DUPLICATE_CALL"),
        ([-3600], "Manual", 14, "OUTCOME_UNKNOWN"),
        ([-3600], "Manual", 16, "APPROVAL_REQUIRED"),
        ([-3600, 3600], "Schedule", 90, "APPROVAL_REQUIRED"),
        ([5], "Schedule", 16, "OUTCOME_UNKNOWN"),
        ([-10], "Manual", 16, "OUTCOME_UNKNOWN"),
        ([5, 9], "Manual", 16, "OUTCOME_UNKNOWN"),
        ([None], "Manual", 16, "OUTCOME_UNKNOWN"),
        (range(3600, 3700), "Manual", 90, "OUTCOME_UNKNOWN"),
    ],
)
def test_a_lost_start_is_reconciled_only_if_the_executions_are_conclusive(
    build_client, azure, starts, trigger, minutes_later, code
):
    azure.on(f"POST {JOB}/start", reset_connection)
    client = build_client(CONTAINER_JOB, now=datetime.now(UTC))
    assert run_approved_restart(client).error["error"] == "OUTCOME_UNKNOWN"

    attempted_at = datetime.now(UTC)
    times = [seconds and (attempted_at + timedelta(seconds=seconds)).isoformat() for seconds in starts]
    executions = [{"name": f"run-{n}", "properties": {"startTime": time}} for n, time in enumerate(times)]
    azure.on(f"{JOB}/executions", respond({"value": executions[:-1], "nextLink": f"{azure.url}/more"}))
    azure.on("/more", respond({"value": executions[-1:]}))
    azure.on(JOB, respond({"properties": {"configuration": {"triggerType": trigger}}}))
    set_time(client, attempted_at + timedelta(minutes=minutes_later))

    assert client.call("restart_job", **RESTART).error["error"] == code
    assert "/more" in [sent.path for sent in azure.requests]
    assert [sent.method for sent in azure.requests].count("POST") == 1
