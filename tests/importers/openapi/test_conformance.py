"""openapi-core validates the requests that reach a loopback server, for every operation of real documents."""

import json
from random import Random
from urllib.parse import parse_qsl, unquote

import pytest
import yaml
from openapi_core import Config, OpenAPI
from openapi_core.testing import MockRequest
from werkzeug.datastructures import MultiDict

from tests.importers.openapi.samples import generate_value
from tests.support import ROOT, skip_unless
from toolcrib import Suite
from toolcrib.schema.normalization import normalize_schema
from toolcrib.testing import Client

pytestmark = pytest.mark.slow

DATA = ROOT.parent / "shared/data/openapi"


def remove_unmapped_discriminator(node):
    """openapi-core would look for a schema named like each value, and find none. The union still applies."""
    if "propertyName" in node.get("discriminator", ()) and "mapping" not in node["discriminator"]:
        del node["discriminator"]
    return node


def adapt_for_validator(node):
    """openapi-core ignores `nullable` in a 3.1 document, so it is rewritten as a union with null."""
    node = remove_unmapped_discriminator(node)
    if node.get("nullable") is True:
        return {"anyOf": [node, {"type": "null"}], "x-original": node}
    if node.get("in") == "query" and "schema" in node:  # It needs a plain `type` to parse a query.
        node["schema"] = node["schema"].get("x-original", node["schema"])
    return node


def build_validator(path, url):
    if path.suffix == ".json":
        is_31 = json.loads(path.read_bytes())["openapi"].startswith("3.1")
        hook = adapt_for_validator if is_31 else remove_unmapped_discriminator
        document = json.loads(path.read_bytes(), object_hook=hook)
    else:
        document = yaml.safe_load(path.read_bytes())
    document["servers"] = [{"url": url}]
    document.pop("security", None)  # Without credentials validation would stop early.
    for item in document["paths"].values():
        for node in (item, *item.values()):
            if isinstance(node, dict):
                node.pop("servers", None)
                node.pop("security", None)
    return OpenAPI.from_dict(document, config=Config(spec_validator_cls=None))


def list_request_errors(validator, url, received):
    request = MockRequest(
        url,
        received.method,
        unquote(received.path),
        args=MultiDict(parse_qsl(received.target.partition("?")[2], keep_blank_values=True)),
        headers=received.headers,
        data=received.body,
        content_type=received.headers.get("content-type", ""),
    )
    errors = validator.request_validator.iter_errors(request)
    return [f"{error!r} {error.__cause__}"[:400] for error in errors]


def call_each_operation(path, backend, request_count=2):
    """Return the suite, the tools that sent no request, and the errors in the requests that were sent."""
    suite = Suite.from_openapi("x", path, base_url=backend.url, operations="*", effect="idempotent")
    client, validator = Client(suite), build_validator(path, backend.url)
    uncalled, invalid_requests = [], {}
    for tool in suite.definitions:
        random, schema, sent_count = Random(tool.name), normalize_schema(tool.load_input()), 0
        for _ in range(40):
            if error := client.call(tool.name, **generate_value(schema, random)).error:
                assert error["error"] == "INVALID_ARGUMENT", (tool.name, error)
                continue
            if errors := list_request_errors(validator, backend.url, backend.requests[-1]):
                invalid_requests[tool.name] = (
                    errors,
                    backend.requests[-1].target,
                    backend.requests[-1].body[:300],
                )
            if (sent_count := sent_count + 1) == request_count:
                break
        if not sent_count:
            uncalled.append((tool.name, error))
    return suite, uncalled, invalid_requests


@pytest.mark.parametrize(
    ("name", "tool_count"),
    [("museum.yaml", 8), ("petstore.yaml", 18), ("twilio-verify.json", 57), ("openai.json", 278)],
)
def test_a_validating_server_accepts_what_is_sent(name, tool_count, backend):
    skip_unless(DATA.is_dir(), "the OpenAPI documents are absent")
    suite, uncalled, invalid_requests = call_each_operation(DATA / name, backend)
    assert (len(suite.definitions), uncalled, invalid_requests) == (tool_count, [], {})
    assert all(
        "multipart/form-data" in reason or "octet-stream" in reason for reason in suite.skipped.values()
    )


def test_the_validator_rejects_an_invalid_request(backend):
    skip_unless(DATA.is_dir(), "the OpenAPI documents are absent")
    path = DATA / "petstore.yaml"
    suite = Suite.from_openapi("x", path, base_url=backend.url, operations="addPet", fixed={"status": 7})
    Client(suite).call("x_addPet", name="Rex", photoUrls=[])
    assert list_request_errors(build_validator(path, backend.url), backend.url, backend.requests[0])
