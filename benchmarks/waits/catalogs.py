"""Seeded catalogs of tools, as lists, OpenAPI documents and apps, and the command that users run on them."""

import json
import random
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.waits import create_temporary_directory

type Json = dict[str, Any]

UNUSED_URL = "http://127.0.0.1:9/mcp"

_VERBS = ["list", "find", "count", "check", "compare", "export", "forecast", "rank", "trace", "verify"]
_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_TYPES: list[Json] = [
    {"type": "string", "maxLength": 80},
    {"type": "string", "format": "date"},
    {"type": "string", "enum": ["open", "held", "closed"]},
    {"type": "integer", "minimum": 0, "maximum": 500},
    {"type": "number", "minimum": 0.5},
    {"type": "boolean"},
    {"type": "array", "items": {"type": "string"}},
]
_APP = '''
import azure.functions as func
from toolcrib import Suite, register

own = Suite("own")

@own.tool(effect="read", max_result_bytes=5_000_000)
async def get_rows(count: int) -> list[dict[str, str | int]]:
    """Return that many rows."""
    return [dict(id=n, name=f"Pallet {{n}} of bay {{n % 17}}", status="shipped") for n in range(count)]

app = func.FunctionApp()
register(app, own, {source})
'''


def generate_tools(count: int) -> list[Json]:
    """Every tool is distinct, to defeat caching. A few words are common, as in prose."""
    rng = random.Random(8)
    vocabulary = ["".join(rng.choices(_SYLLABLES, k=3)) for _ in range(4000)]

    def choose_words(length: int) -> list[str]:
        return [vocabulary[int(len(vocabulary) ** rng.random()) - 1] for _ in range(length)]

    def generate_schema(max_count: int) -> Json:
        described = {
            name: rng.choice(_TYPES) | {"description": " ".join(choose_words(7))}
            for name in choose_words(max_count)
        }
        return {"type": "object", "properties": described, "required": list(described)[:1]}

    return [
        {
            "name": f"{rng.choice(_VERBS)}_{rng.choice(vocabulary)}_{number}",
            "description": " ".join(choose_words(25)).capitalize() + ".",
            "inputSchema": generate_schema(5) | {"additionalProperties": False},
            "outputSchema": generate_schema(6),
        }
        for number in range(count)
    ]


def generate_openapi(count: int) -> Json:
    """Operations that take a query, and `rows`, which takes a `count`."""

    def build_path_item(name: str, description: str, fields: Json) -> Json:
        parameters = [{"name": key, "in": "query", "schema": schema} for key, schema in fields.items()]
        content = {"application/json": {"schema": {"$ref": f"#/components/schemas/{name}"}}}
        responses = {"200": {"description": "Found.", "content": content}}
        operation = {"operationId": name, "summary": description}
        return {"get": operation | {"parameters": parameters, "responses": responses}}

    tools = generate_tools(count - 1)
    paths = {
        f"/{t['name']}": build_path_item(t["name"], t["description"], t["inputSchema"]["properties"])
        for t in tools
    }
    paths["/rows"] = build_path_item("rows", "Return that many rows.", {"count": {"type": "integer"}})
    schemas = {tool["name"]: tool["outputSchema"] for tool in tools} | {"rows": {"type": "array"}}
    info = {"title": "Catalog", "version": "1"}
    return {"openapi": "3.0.3", "info": info, "paths": paths, "components": {"schemas": schemas}}


def write_json(path: Path, document: Json) -> Path:
    path.write_text(json.dumps(document), encoding="utf-8")
    return path


@contextmanager
def create_app_with_source(source: str) -> Iterator[Path]:
    """Yield the directory of an app that serves `get_rows` and the suite expression `source`."""
    with create_temporary_directory() as directory:
        (directory / "function_app.py").write_text(_APP.format(source=source), encoding="utf-8")
        write_json(directory / "host.json", {"version": "2.0"})
        yield directory


@contextmanager
def create_app(count: int) -> Iterator[Path]:
    """All of its tools but `get_rows` are those of a frozen upstream server."""
    with create_app_with_source(
        f"Suite.from_mcp('up', url={UNUSED_URL!r}, contract='up.json', effect='read')"
    ) as directory:
        write_json(directory / "up.json", {"tools": generate_tools(count - 1)})
        yield directory


def run_command(directory: Path, *arguments: str, expected_output: str, status: int = 0) -> None:
    command = [sys.executable, "-m", "toolcrib", *arguments]
    process = subprocess.run(
        command, cwd=directory, capture_output=True, encoding="utf-8", timeout=120, check=False
    )
    assert process.returncode == status, process.stdout[-2000:] + process.stderr[-2000:]
    assert expected_output in process.stdout, process.stdout[-2000:]
