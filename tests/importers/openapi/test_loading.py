import ast
import subprocess

import pytest

from tests.importers.openapi.documents import build_body, build_parameter, build_ref, build_suite
from tests.support import ROOT, build_python_command
from toolcrib import Cache, DefinitionError, Suite
from toolcrib.importers.openapi import cache
from toolcrib.testing import Client

URL = "http://127.0.0.1:1"  # Never called.
DEPOT = (ROOT / "docs/examples/depot.yaml").read_text(encoding="utf-8")
ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))
PACKAGE = ROOT / "toolcrib"
MODULES_WITHOUT_EFFECT_ON_DERIVATION = [
    # They build errors, which are not cached.
    "errors.py",
    "config/syntax_errors.py",
    "http/urls.py",
    # They are imported for ImportedTool and Overrides, which run at every start.
    "content.py",
    "injection.py",
    "definitions/callee.py",
    "definitions/model.py",
    "definitions/options.py",
    "definitions/parameters.py",
    "definitions/returns.py",
]


@pytest.fixture
def load_suite(tmp_path):
    def load_suite(content=DEPOT, **options):
        (tmp_path / "api.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
        return Suite.from_openapi("s", tmp_path / "api.yaml", base_url=URL, **options)

    return load_suite


def list_tool_names(suite):
    return [item.name for item in suite.definitions]


@pytest.mark.parametrize(
    ("operations", "expected_operations"),
    [
        (None, ["listParcels"]),
        ("post", ["sendParcel"]),
        (["sendParcel"], ["sendParcel"]),
        ("parcels", ["listParcels", "sendParcel"]),
    ],
)
def test_operations_are_selected(load_suite, operations, expected_operations):
    assert list_tool_names(load_suite(operations=operations)) == [f"s_{item}" for item in expected_operations]


def test_defaults_apply_where_valid_and_overrides_take_precedence(load_suite):
    overrides = {"sendParcel": {"name": "send", "timeout": 9}}
    tools = load_suite(operations="*", cache=Cache(5), timeout=3, overrides=overrides).definitions
    assert [(t.name, t.effect, t.timeout, bool(t.cache)) for t in tools] == [
        ("s_listParcels", "read", 3, True),
        ("send", "write", 9, False),
    ]


@pytest.mark.parametrize(
    ("options", "suggestion"),
    [
        ({"operations": "parcel"}, "parcels"),
        ({"overrides": {"listParcel": {}}}, "listParcels"),
        ({"overrides": {"listParcels": {"role": []}}}, "roles"),
        ({"overrides": {"listParcels": {"fixed": {"sit": 1}}}}, "site"),
        ({"fixed": {"sit": 1}}, "site"),
    ],
)
def test_an_unknown_name_gets_a_suggestion(load_suite, options, suggestion):
    with pytest.raises(DefinitionError, match=f"Did you mean '{suggestion}'"):
        load_suite(**options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_holds_only_json_values(load_suite, encoding):
    merged = "x-a: &a {in: query}\n" + DEPOT.replace("country, in: query", "country, <<: *a")
    tools = Client(load_suite(merged.replace("\n", "\r\n").encode(encoding))).tools()
    fields = tools["s_listParcels"]["inputSchema"]["properties"]
    assert (fields["since"]["default"], fields["country"]["enum"]) == ("2026-01-31", ["fr", "no", "se"])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("swagger: '2.0'", "Swagger 2.0"),
        ("", "not an OpenAPI document"),
        ("a: [", "line 2"),
        ("a: 1\na: 2", "'a' twice"),
        ("a: &a [*a]", "refers to itself"),
        (ALIAS_BOMB, "aliases expand"),
        ("[" * 300, "nested more than"),
        (b"a: caf\xe9 noir", "UTF-8"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_invalid_file_is_rejected_with_its_cause(load_suite, content, cause):
    with pytest.raises(DefinitionError, match=cause):
        load_suite(content)


def test_an_unsupported_operation_is_logged_once_and_nothing_is_fetched(tmp_path, backend, caplog):
    operations = {
        "valid": {},
        "remote": {"requestBody": build_body({"$ref": f"{backend.url}/schema.json"})},
        "dangling": {"parameters": [build_parameter("a", schema=build_ref("Gone"))]},
        "cycle": {"requestBody": build_body(build_ref("Self"))},
        "cookie": {"parameters": [build_parameter("a", "cookie", required=True)]},
        "broken": {"parameters": [{}]},
    }
    paths = {f"/{name}": {"post": item | {"operationId": name}} for name, item in operations.items()}
    suite = build_suite(tmp_path, URL, paths, {"Self": {"allOf": [build_ref("Self")]}})
    assert (list_tool_names(suite), list(suite.skipped), backend.requests) == (
        ["s_valid"],
        list(operations)[1:],
        [],
    )
    assert "outside the document" in suite.skipped["remote"]
    assert caplog.text.count("is defined as itself") == 1


def test_names_are_valid_and_adding_an_operation_renames_none(tmp_path):
    ids = ["a.b", "a/b", "a_b", "é", "x" * 70 + "1", "x" * 70 + "2", None]
    previous_names = []
    for count in range(1, len(ids) + 1):
        paths = {f"/{n}": {"get": {"operationId": ids[n]}} for n in reversed(range(count))}
        listed = list(Client(build_suite(tmp_path, URL, paths)).tools())
        assert len(listed) == count
        assert set(previous_names) < set(listed)
        previous_names = listed


def test_a_stale_damaged_or_unwritable_cache_changes_nothing(
    load_suite, cache_directory, monkeypatch, caplog
):
    load_suite()
    (file,) = cache_directory.glob("[!.]*")
    file.write_bytes(file.read_bytes().replace(b"List the", b"Lost the"))
    assert load_suite().definitions[0].description.startswith("List the")
    assert (
        load_suite(DEPOT.replace("List the", "Count the")).definitions[0].description.startswith("Count the")
    )
    monkeypatch.setattr(cache, "CACHE_DIRECTORY", str(file / "below a file"))
    assert list_tool_names(load_suite()) == ["s_listParcels"]
    assert "cannot be written" in caplog.text


def test_a_warm_start_from_any_directory_imports_no_derivation_code(tmp_path):
    app = tmp_path / "app"
    (app / "suites").mkdir(parents=True)
    (app / "api.yaml").write_text(DEPOT)
    (app / "suites/depot.py").write_text(
        f"from toolcrib import Suite\nsuite = Suite.from_openapi('s', 'api.yaml', base_url='{URL}')"
    )
    (app / "function_app.py").write_text(
        "import sys, azure.functions as func, toolcrib, suites.depot\n"
        "toolcrib.register(func.FunctionApp(), suites.depot.suite)\n"
        "print(*sys.modules)"
    )
    command = build_python_command(app / "function_app.py")
    cold, warm = (
        set(subprocess.check_output(command, cwd=tmp_path, text=True, timeout=60).split()) for _ in range(2)
    )
    package = "toolcrib.importers.openapi"
    assert {"yaml", f"{package}.derive"} <= cold
    assert not cold & {"jsonschema_rs", "aiohttp"}
    assert not warm & {"yaml", "jsonschema_rs", "aiohttp"}
    assert {name for name in warm if name.startswith(package)} == {package, f"{package}.cache"}


@pytest.mark.parametrize("pattern", cache.SOURCE_PATTERNS)
def test_each_source_pattern_of_the_cache_matches_a_file(pattern):
    assert list(PACKAGE.glob(pattern))


def list_imported_files(path):
    """Return the library's files that `path` imports, including imports inside functions."""
    modules = []
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    stems = [ROOT.joinpath(*module.split(".")) for module in modules if module.startswith("toolcrib.")]
    candidates = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    return [file for file in candidates if file.is_file()]


def test_the_cache_checksum_covers_each_module_that_derivation_imports():
    covered = {path for pattern in cache.SOURCE_PATTERNS for path in PACKAGE.glob(pattern)}
    exempt = {PACKAGE / name for name in MODULES_WITHOUT_EFFECT_ON_DERIVATION}
    reached = [PACKAGE / "importers/openapi/derive.py"]
    for path in reached:
        if path not in exempt:
            reached += set(list_imported_files(path)).difference(reached)
    assert set(reached) - covered == exempt
