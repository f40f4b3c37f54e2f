import json
import re
from xml.etree import ElementTree

import pytest

from tests.support import ROOT
from tests.support.bicep import TENANT, simulate_deployment

CLIENT = "33333333-3333-3333-3333-333333333333"
KEY_AUTH = {"gatewayEmail": "ops@example.com", "gatewayCallsPerMinute": 90}
ENTRA_AUTH = KEY_AUTH | {"auth": "entra", "entraClientId": CLIENT}


def parse_policy(deployment, route):
    return ElementTree.fromstring(
        deployment.find_one("policies", f"{route}/policies/policy").properties["value"]
    )


@pytest.mark.parametrize(
    "path", sorted((ROOT / "infra" / "policies").glob("*.xml")), ids=lambda path: path.name
)
def test_no_policy_retries_caches_logs_or_reads_a_body(path):
    root = ElementTree.parse(path).getroot()

    assert [section.tag for section in root] == ["inbound", "backend", "outbound", "on-error"]
    assert not [item.tag for item in root.iter() if re.match("retry|cache|log|trace|send", item.tag)]
    assert ".Body" not in ElementTree.tostring(root, encoding="unicode")
    assert [item.get("buffer-response") for item in root.iter("forward-request")] == (
        ["false"] if path.stem == "global" else []
    )


@pytest.mark.parametrize("parameters", [KEY_AUTH, ENTRA_AUTH])
def test_the_gateway_forwards_calls_and_holds_no_credential(parameters):
    deployment = simulate_deployment(**parameters)
    backend = deployment.find_one("backends").properties
    route = deployment.find_one("apis", "mcp-main").properties
    policies = "".join(item.properties["value"] for item in deployment.find_all("policies"))

    assert backend["url"] == deployment.outputs["APP_URL"] + "/runtime/webhooks/mcp"
    assert (route["type"], route["backendId"]) == ("mcp", "app-main")
    assert deployment.outputs["MCP_URL"].endswith(f".azure-api.net/{route['path']}")
    assert "credentials" not in backend
    assert not [
        item for kind in ("namedValues", "loggers", "diagnostics") for item in deployment.find_all(kind)
    ]
    assert not re.search(r"__[A-Z_]+__|\{\{|authentication-|x-functions-key", policies)
    assert "X-Correlation-ID" in policies
    assert parse_policy(deployment, "mcp-main").find("inbound/rate-limit-by-key").get("calls") == "90"


def test_malformed_json_from_one_caller_cannot_trip_the_breaker():
    [rule] = simulate_deployment(**KEY_AUTH).find_one("backends").properties["circuitBreaker"]["rules"]

    assert rule["failureCondition"]["statusCodeRanges"] == [{"min": 502, "max": 504}]


def test_the_gateway_checks_the_token_and_then_limits_its_subject():
    deployment = simulate_deployment(**ENTRA_AUTH, allowedClients="a,b")
    settings = deployment.find_one("config", "appsettings").properties
    _base, token_validation, rate_limit = parse_policy(deployment, "mcp-main").find("inbound")

    assert (token_validation.tag, token_validation.get("tenant-id")) == ("validate-azure-ad-token", TENANT)
    assert ",".join(item.text for item in token_validation[0]) == settings["TOOLCRIB_ALLOWED_CLIENTS"]
    assert ",".join(item.text for item in token_validation[1]) == settings["TOOLCRIB_AUDIENCE"]
    assert f'Variables["{token_validation.get("output-token-variable-name")}"]' in rate_limit.get(
        "counter-key"
    )


def test_the_challenge_links_to_the_gateways_resource_metadata():
    deployment = simulate_deployment(**ENTRA_AUTH, release="r7")
    challenge = parse_policy(deployment, "mcp-r7").findtext(
        "on-error//set-header[@name='WWW-Authenticate']/value"
    )
    fields = dict(re.findall(r'(\w+)="(.*?)"', challenge))
    document = json.loads(parse_policy(deployment, "metadata-r7").findtext(".//set-body"))
    url = deployment.outputs["MCP_URL"]

    metadata_path = deployment.find_one("apis", "metadata-r7").properties["path"]
    assert fields["resource_metadata"] == url.replace("r7/mcp", metadata_path)
    assert document["resource"] == url
    assert document["scopes_supported"] == [fields["scope"]] == [f"api://{CLIENT}/user_impersonation"]
    assert document["authorization_servers"] == [f"https://login.microsoftonline.com/{TENANT}/v2.0"]
