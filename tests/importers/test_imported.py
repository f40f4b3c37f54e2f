import pytest
from hypothesis import given, settings
from jsonschema import Draft202012Validator

from tests.release.test_diff import SCHEMAS, VALUES
from tests.support.probes import assert_portable
from toolcrib import Suite
from toolcrib.importers.tool import ImportedTool, build_published_schema
from toolcrib.testing import Client

pytestmark = pytest.mark.slow

PET = {
    "type": "object",
    "required": ["pet"],
    "properties": {
        "pet": {"$ref": "#/$defs/Pet"},
        "page-size": {"type": "integer", "default": 10},
        "price": {"type": "number", "multipleOf": 0.01},
    },
    "$defs": {
        "Named": {"properties": {"name": {"type": "string", "pattern": "^[a-z]+$"}}, "required": ["name"]},
        "Pet": {"allOf": [{"$ref": "#/$defs/Named"}, {"properties": {"friend": {"$ref": "#/$defs/Pet"}}}]},
    },
}


def build_imported_client(schema, **options):
    async def send(**arguments):
        return arguments

    suite = Suite("s")
    fields = {"name": "t", "suite": "s", "explicit_description": "T.", "effect": "read"} | options
    suite.definitions.append(
        ImportedTool(
            function=send, published_input=build_published_schema(schema), load_input=lambda: schema, **fields
        )
    )
    return Client(suite)


def test_arguments_are_coerced_and_no_default_is_added():
    sent = {"pet": '{"name": "rex", "friend": {"name": "tom"}}', "price": "0.07", "page-size": None}
    assert build_imported_client(PET).call("t", **sent).data == {
        "pet": {"name": "rex", "friend": {"name": "tom"}},
        "price": 0.07,
    }


@pytest.mark.parametrize(
    ("pet", "field"),
    [
        ({"name": "rex\n"}, "pet.name"),
        ({"name": "a", "friend": {}}, "pet.friend.name"),
        ({"name": "a", "nme": 1}, "pet.nme"),
    ],
)
def test_the_source_schema_is_enforced_at_any_depth(pet, field):
    assert build_imported_client(PET).call("t", pet=pet).error["details"]["fields"] == [field]


def test_an_omitted_argument_is_the_same_action_as_its_default_and_none_to_a_check():
    client = build_imported_client(PET, effect="write", checks=[lambda price: price is None])
    assert client.call("t", pet={"name": "a"}).error is None
    assert client.call("t", pet={"name": "a"}, **{"page-size": 10}).error["error"] == "DUPLICATE_CALL"


@settings(max_examples=400)
@given(SCHEMAS)
def test_what_the_tool_accepts_is_valid_and_the_published_schema_allows_it(schema):
    source_schema = {"type": "object", "properties": {"x": schema}, "required": ["x"]}
    client = build_imported_client(source_schema)
    published = client.tools()["t"]["inputSchema"]
    Draft202012Validator.check_schema(published)
    assert_portable(published)
    for value in filter(None, VALUES[::2]):
        if (result := client.call("t", x=value)).error:
            assert result.error["error"] == "INVALID_ARGUMENT"
        else:
            Draft202012Validator(source_schema).validate(result.data)
            if "null" not in result.text:
                Draft202012Validator(published).validate(result.data)


def test_an_imported_suite_can_be_pinned_or_searched(tmp_path):
    (tmp_path / "tools.json").write_text('{"tools": [{"name": "find", "description": "Find a parcel."}]}')
    suites = [
        Suite.from_mcp(name, url="http://127.0.0.1:9/mcp", contract=tmp_path / "tools.json", pinned=pinned)
        for name, pinned in [("shown", True), ("hidden", False)]
    ]
    client = Client(*suites, search=True)
    assert {name for name in client.tools() if name.endswith("_find")} == {"shown_find"}
    assert "hidden_find" in client.call("tool_search", query="parcel").text
