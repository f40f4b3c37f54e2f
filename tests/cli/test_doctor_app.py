import json
import shutil

import pytest

from tests.cli.sample import write_app
from tests.support import ROOT, run_cli
from tests.support.backend import Backend, respond
from tests.support.issuer import APP, CLIENT, TENANT
from toolcrib.doctor.app import BUNDLE_ID, check_settings

HOST = {"version": "2.0", "extensionBundle": {"id": BUNDLE_ID, "version": "[4.36.0, 5.0.0)"}}
ANONYMOUS = {"extensions": {"mcp": {"system": {"webhookAuthorizationLevel": "anonymous"}}}}
ENTRA = {
    "TOOLCRIB_AUTH": "entra",
    "TOOLCRIB_TENANT_ID": TENANT,
    "TOOLCRIB_AUDIENCE": APP,
    "TOOLCRIB_ALLOWED_CLIENTS": CLIENT,
}
UNPORTABLE_APP = """\
import json
import azure.functions as func

app = func.FunctionApp()
SCHEMA = json.dumps({"type": "object", "properties": {"a": {"anyOf": [{"type": "string"}]}}})
for number, name in enumerate(["orders.get", "a" * 54, *(f"tool_{n}" for n in range(127))]):
    declare = app.mcp_tool_trigger(
        arg_name="context", tool_name=name, description="A", use_worker_input_schema=True, input_schema=SCHEMA
    )
    app.function_name(f"f{number}")(declare(lambda context: ""))

@app.blob_trigger(arg_name="blob", path="in", connection="AzureWebJobsStorage")
def on_blob(blob):
    pass
"""


def run_doctor(directory, status):
    process = run_cli("doctor", directory, "--json")
    assert process.returncode == status, process.stdout + process.stderr
    return {finding["check"]: finding for finding in json.loads(process.stdout)["findings"]}


@pytest.fixture
def run_settings_checks(tmp_path):
    def run(host=None, values=None):
        (tmp_path / "host.json").write_text(json.dumps(HOST | (host or {})), "utf-8-sig")
        (tmp_path / "local.settings.json").write_text(json.dumps({"Values": values or {}}))
        return {finding.id: finding for finding in check_settings(tmp_path)}

    return run


def test_the_shipped_app_has_only_sample_data_warnings_and_is_not_modified(shipped_app, tmp_path):
    app = shutil.copytree(
        shipped_app, tmp_path / "app", ignore=shutil.ignore_patterns(".toolcrib", "toolcrib")
    )
    process = run_cli("doctor", app)
    assert process.returncode == 0
    assert process.stdout.endswith("Problems: 0. Warnings: 3. Not checked: 0.\n"), process.stdout
    assert process.stdout.count("warning      sample-data ") == 3
    assert not (app / ".toolcrib").exists()


def test_finds_what_clients_reject_and_a_drifted_contract(tmp_path):
    (tmp_path / "schemas").mkdir()
    shutil.copy(ROOT / "schemas/contract.json", tmp_path / "schemas")
    results = run_doctor(write_app(tmp_path, UNPORTABLE_APP), 1)

    assert "no host.json" in results["files"]["detail"]
    assert "129 tools" in results["tool-count"]["detail"]
    assert "search=True" in results["tool-count"]["fix"]
    assert [line.split(":")[0] for line in results["names"]["detail"].splitlines()] == [
        "orders.get",
        "a" * 54,
    ]
    assert "orders.get: anyOf at a" in results["schemas"]["detail"]
    assert results["schemas"]["detail"].endswith("and 119 more")
    assert "drifted" in results["contract"]["detail"]
    assert "'on_blob' is skipped" in results["app"]["detail"]
    assert all(finding["fix"] for finding in results.values() if finding["status"] == "problem")


def test_an_app_that_does_not_load_skips_the_dependent_checks(tmp_path):
    results = run_doctor(write_app(tmp_path, "import no_such_package"), 1)
    assert "line 1: ModuleNotFoundError" in results["app"]["detail"]
    assert {results[name]["status"] for name in ("names", "schemas", "contract")} == {"not_checked"}


@pytest.mark.parametrize(
    ("version", "status"),
    [
        *(
            (version, "passed")
            for version in ["[4.36.0, 5.0.0)", "[4.37.1]", "[4.36.*,)", "4.38.0", "[4.36, 4.36.0]"]
        ),
        *((version, "warning") for version in ["[4.*, 5.0.0)", "[4.0.0, 5.0.0)", "4.*", "4.29.0"]),
        *(
            (version, "failed")
            for version in ["[3.*, 4.0.0)", "[4.0.0, 4.36.0)", "[4.29.0]", "3.*", "latest", None]
        ),
    ],
)
def test_checks_the_bundle_version_range(run_settings_checks, version, status):
    assert (
        run_settings_checks({"extensionBundle": {"id": BUNDLE_ID, "version": version}})["bundle"].status
        == status
    )


@pytest.mark.parametrize(
    ("host", "values", "name", "status", "expected_text"),
    [
        ({"extensionBundle": None}, {}, "bundle", "failed", "no MCP triggers"),
        ({"version": None}, {}, "files", "failed", '"version": "2.0"'),
        (ANONYMOUS, {}, "access", "failed", "anonymous and Entra is off"),
        (ANONYMOUS, ENTRA, "access", "passed", "need a token"),
        ({}, ENTRA, "access", "warning", "rejects a valid token"),
        ({}, {"TOOLCRIB_AUTH": "entra"}, "settings", "failed", "needs TOOLCRIB_TENANT_ID"),
        ({}, {"TOOLCRIB_AUTH": "entra"}, "store", "not_checked", "not valid"),
        ({}, ENTRA | {"TOOLCRIB_TENANT_ID": "contoso"}, "settings", "failed", "not an id"),
        ({}, ENTRA | {"TOOLCRIB_AUDIENCE": "https://ai.azure.com"}, "audience", "failed", "own app"),
        ({}, ENTRA | {"TOOLCRIB_AUDIENCE": "https://a.onmicrosoft.com/x"}, "audience", "passed", "not one"),
        (
            {},
            ENTRA | {"TOOLCRIB_AUDIENCE": "https://a.eu.cloudapp.azure.com"},
            "audience",
            "passed",
            "not one",
        ),
        ({}, {"TOOLCRIB_STATE": "host.json"}, "store", "failed", "not a database"),
        ({}, {"TOOLCRIB_STATE": "host.json/state.db"}, "store", "failed", "TOOLCRIB_STATE"),
        ({}, {"Nested": {}}, "files", "failed", "must be a string"),
    ],
)
def test_explains_a_setting(run_settings_checks, host, values, name, status, expected_text):
    finding = run_settings_checks(host, values)[name]
    assert finding.status == status
    assert expected_text in finding.detail + finding.fix


def test_detects_a_storage_account_that_denies_access(run_settings_checks, monkeypatch):
    with Backend(respond({}, 403)) as storage:
        account = f"AccountName=shop;AccountKey=cGxhbnRlZA==;TableEndpoint={storage.url}/shop"
        monkeypatch.setenv("AzureWebJobsStorage", account)
        finding = run_settings_checks(values={"TOOLCRIB_STATE": "azure"})["store"]

    assert (finding.status, [request.method for request in storage.requests]) == ("failed", ["GET"])
    assert "403" in finding.detail
    assert "cGxhbnRlZA" not in finding.detail
