"""Import time is latency: for the first call after a scale to zero, and for every command."""

import subprocess

import pytest

from tests.support import build_python_command

HEAVY_MODULES = {"mcp", "uvicorn", "httpx", "httpx2", "jwt", "azure.identity", "azure.data", "sqlite3"}
HEAVY_MODULES |= {"jinja2", "aiohttp", "Stemmer", "yaml", "jsonschema", "jsonschema_rs", "regex", "numpy"}
SERVER_MODULES = {
    "pydantic",
    "pydantic_core",
    "azure.functions",
    "toolcrib.definitions",
    "toolcrib.middleware",
}


@pytest.fixture(autouse=True)
def disable_subprocess_coverage(monkeypatch):
    monkeypatch.delenv("COVERAGE_PROCESS_CONFIG", raising=False)  # Coverage imports sqlite3.


def list_imported_modules(source, cwd):
    command = build_python_command("-c", f"import sys; {source}; print(*sys.modules)")
    process = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stderr
    modules = set(process.stdout.split())
    assert "toolcrib" in modules
    return modules


def test_importing_the_app_loads_no_heavy_module(shipped_app):
    assert not list_imported_modules("import function_app", shipped_app) & HEAVY_MODULES


@pytest.mark.parametrize("command", ["approvals", "outcomes", "enable", "promote"])
def test_a_store_command_starts_without_the_server(command, tmp_path):
    modules = list_imported_modules(f"import toolcrib.cli; toolcrib.cli.build_parser({command!r})", tmp_path)
    assert not modules & (HEAVY_MODULES | SERVER_MODULES)


@pytest.mark.parametrize("command", ["approvals", "outcomes"])
def test_listing_stored_records_does_not_import_the_server(command, tmp_path):
    (tmp_path / "state.db").touch()
    source = f"import toolcrib.cli; assert toolcrib.cli.main([{command!r}, 'list', '--state=state.db']) == 0"
    assert not list_imported_modules(source, tmp_path) & SERVER_MODULES


def test_the_console_does_not_import_azure(tmp_path):
    assert "azure.functions" not in list_imported_modules("import toolcrib.console.views", tmp_path)
