import json
import shutil

import pytest

from tests.cli.sample import write_app
from tests.support import run_cli
from tests.support.deployment import copy_deployed_files

APP_WITH_HOOK = """\
import azure.functions as func
from toolcrib import Suite, register

suite = Suite("shop")

@suite.tool(effect="read")
def get_stock() -> int:
    "Count the stock."
    return 1

def find_sample_data():
    {body}

app = func.FunctionApp()
register(app, suite)
"""


def get_sample_findings(app):
    findings = json.loads(run_cli("doctor", app, "--json").stdout)["findings"]
    return [
        (finding["status"], finding["detail"]) for finding in findings if finding["check"] == "sample-data"
    ]


def write_settings(app, **values):
    (app / "local.settings.json").write_text(json.dumps({"Values": values}))


def test_each_sample_is_reported_until_it_is_replaced(tmp_path):
    app = copy_deployed_files(tmp_path / "app")
    findings = get_sample_findings(app)
    assert [status for status, _ in findings] == ["warning"] * 3
    for source in ("sample_orders.json", "returns_policy.md", "sample_job.py", "Runbooks", "prices.json"):
        assert any(source in detail for _, detail in findings)

    shutil.copy(app / "tools/orders/sample_orders.json", app / "orders.json")
    (app / "tools/orders/returns_policy.md").write_text("# No returns")
    (app / "operations.toml").write_text('environments.test.time_zone = "UTC"')
    (app / "tools/pricing/prices.json").write_text(
        json.dumps({"as_of": "2027-01-01T00:00:00Z", "prices": []})
    )
    write_settings(app, ORDERS_FILE="orders.json", OPERATIONS_FILE="operations.toml")
    assert [status for status, _ in get_sample_findings(app)] == ["ok"]


def test_an_invalid_data_file_is_a_problem(tmp_path):
    app = copy_deployed_files(tmp_path / "app")
    (app / "orders.json").write_text('[{"placed_on": "02/11/2026"}]')
    write_settings(app, ORDERS_FILE="orders.json")
    status, detail = get_sample_findings(app)[0]
    assert status == "problem"
    assert "orders.json, order 1" in detail


@pytest.mark.parametrize(
    ("body", "status", "detail"),
    [
        ('return ["The stock is made up."]', "warning", "shop: The stock is made up."),
        ('return "The stock is made up."', "not_checked", "must return a list"),
        ("return 1 / 0", "not_checked", "ZeroDivisionError"),
    ],
)
def test_the_hook_of_a_users_suite_is_run(tmp_path, body, status, detail):
    (finding,) = get_sample_findings(write_app(tmp_path, APP_WITH_HOOK.format(body=body)))
    assert finding[0] == status
    assert detail in finding[1]
