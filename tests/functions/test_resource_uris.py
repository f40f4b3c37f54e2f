"""Resource URIs are registered and read under the rules of the extension and of .NET's `System.Uri`."""

import random
import re

import azure.functions as func
import pytest

from toolcrib import DefinitionError, Suite, register
from toolcrib.config.resource_uris import TemplateMatcher
from toolcrib.emulator.app import index_app
from toolcrib.emulator.errors import StartupError
from toolcrib.emulator.extension import Extension
from toolcrib.testing import Client

URIS_THAT_FAIL_HOST_STARTUP = [
    "db://{host}:{port}/status",
    "db://main:{port}",
    "db://main:65536",
    "repo://{host}:{name}",
    "config://app:settings",
    "docs://a,b",
    "docs://a..b",
    "docs://getting%20started",
    "docs://{host}+{name}",
    "docs://[zz]/a",
    "https:///a",
    "file://main:80/a",
]
INVALID_HOST_COMPONENTS = [
    "my%20note",
    "caf%C3%A9",
    "a%40b.com",
    "a b",
    "a:b",
    "a,b",
    "a+b",
    "a~b",
    "x" * 300,
]


def create_suite(*uris):
    suite = Suite("notes")
    for index, uri in enumerate(uris):

        def read_note(name: str = "", host: str = "", port: str = "") -> str:
            """A note."""
            return f"{host}{port}{name}"

        suite.resource(uri, name=f"note_{index}")(read_note)
    return suite


def load_triggers(*uris):
    app = func.FunctionApp()
    for index, uri in enumerate(uris):
        trigger = app.mcp_resource_trigger(arg_name="context", uri=uri, resource_name=f"note_{index}")
        app.function_name(f"note_{index}")(trigger(lambda context: ""))
    return Extension(index_app(app))


@pytest.mark.parametrize("uri", URIS_THAT_FAIL_HOST_STARTUP)
def test_a_uri_that_fails_host_startup_is_rejected(uri):
    with pytest.raises(DefinitionError, match=r"would stop the Functions host.*in the path"):
        register(func.FunctionApp(), create_suite(uri))
    with pytest.raises(StartupError, match="has an invalid trigger"):
        load_triggers(uri)


@pytest.mark.parametrize("uris", [["db://a/{id}/{ID}"], ["db://a/{b}{c}"], ["db://a/{b}", "DB://a/{c}"]])
def test_ambiguous_templates_fail_emulator_startup(uris):
    with pytest.raises(StartupError, match="has an invalid trigger"):
        load_triggers(*uris)


@pytest.mark.parametrize(
    ("uri", "correction"),
    [
        ("docs://tree/{+name}", "Write {name}"),
        ("docs://menu/café/{name}", "Write 'docs://menu/caf%C3%A9/{name}'"),
        ("docs://menu/café", "Write 'docs://menu/caf%C3%A9'"),
        ("docs://menu/100%/a|b", "Write 'docs://menu/100%25/a%7Cb'"),
        ("docs://café/{name}", "only ASCII"),
        ("docs://tree/{name}/{NAME}", "once, ignoring case"),
    ],
)
def test_an_unreadable_uri_is_rejected_with_the_correction(uri, correction):
    with pytest.raises(DefinitionError, match=re.escape(correction)):
        register(func.FunctionApp(), create_suite(uri))


@pytest.mark.parametrize(
    ("template", "uri", "expected"),
    [
        ("rooms://{name}/plan", "rooms://R-101/plan", "R-101"),
        ("docs://tree/{name}", "docs://tree/a%2Fb", "a/b"),
        ("docs://menu/caf%C3%A9/{name}", "docs://menu/caf%c3%a9/tea", "tea"),
        ("db://{host}:5432/{name}", "db://a.b:5432/c", "a.bc"),
        ("db://servers/{host}:{port}", "db://servers/a:1", "a1"),
        ("db://[::1]/{name}", "db://[::1]/a,b", "a,b"),
        ("file:///{name}", "file:///a.txt", "a.txt"),
        ("docs://find?{name}", "docs://find?a/b", "a/b"),
    ],
)
def test_a_valid_template_is_readable(template, uri, expected):
    assert Client(create_suite(template)).read(uri) == expected


@pytest.mark.parametrize("value", INVALID_HOST_COMPONENTS, ids=lambda value: value[:12])
def test_a_value_that_fails_in_the_host_works_in_the_path(value, caplog):
    client = Client(create_suite("notes://{name}", "notes://by-name/{name}"))
    with pytest.raises(Exception, match=r"An error occurred\.") as raised:
        client.read(f"notes://{value}")
    assert raised.value.code == -32603
    assert "its host" in caplog.text
    assert client.read(f"notes://by-name/{value}")


def test_a_shadowed_template_is_rejected():
    general, specific = "docs://files/{name}", "docs://files/{name}.json"
    with pytest.raises(DefinitionError, match=re.escape(f"Declare {specific!r} first")):
        register(func.FunctionApp(), create_suite(general, specific))
    client = Client(create_suite(specific, general, "docs://files/index"))
    uris = ["docs://files/a.json", "docs://files/a.md", "docs://files/index"]
    assert [client.read(uri) for uri in uris] == ["a", "a.md", ""]


def test_a_long_uri_does_not_cause_backtracking():
    matcher = TemplateMatcher("docs://a/{b}-{c}-{d}_{e}")
    assert matcher.match("docs://a/1-2-3_" + "-" * 60_000) == ["1", "2", "3", "-" * 60_000]
    assert matcher.match("docs://a/" + "-" * 60_000 + "_" * 60_000 + "/") is None


def test_the_matcher_agrees_with_a_greedy_regular_expression():
    generator = random.Random(1)

    def generate_text(alphabet, minimum, maximum):
        return "".join(generator.choices(alphabet, k=generator.randint(minimum, maximum)))

    for _ in range(2000):
        literals = [generate_text("a-/", 1, 2) for _ in range(generator.randint(2, 4))]
        uri = literals[0] + "".join(generate_text("aaA--/", 0, 4) + literal for literal in literals[1:])
        match = re.fullmatch("([^/?#]+)".join(map(re.escape, literals)), uri, re.IGNORECASE)
        assert TemplateMatcher("{p}".join(literals)).match(uri) == (match and list(match.groups()))
