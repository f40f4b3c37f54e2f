"""What tool search finds, costs and saves: `python -m benchmarks.recall [--hybrid] [DATA]`.

DATA contains the directories `metatool` and `seal-tools`, each with tools.json and its queries.
"""

import argparse
import asyncio
import json
import os
import statistics
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import azure.functions as func

from toolcrib import Suite, register
from toolcrib.config.settings import load_settings
from toolcrib.definitions.model import Tool
from toolcrib.importers.tool import ImportedTool, build_published_schema
from toolcrib.search.finder import build_embedding_texts
from toolcrib.testing import Client

type Json = dict[str, Any]
type Trigger = Callable[[str], Awaitable[str]]

TOKENIZER = "openai-community/gpt2"


async def _return_empty(**arguments: Any) -> str:
    return ""


async def get_order(order_id: str) -> dict[str, str]:
    """Return one order."""
    return {"order_id": order_id, "status": "shipped"}


def build_suite(tools: list[Json]) -> Suite:
    """Replace invalid characters in names with underscores, and append underscores to duplicate names."""
    suite, used_names = Suite("data"), set()
    for tool in tools:
        name = "".join(c if c.isascii() and c.isalnum() else "_" for c in tool["name"])[:60]
        while name.lower() in used_names:
            name += "_"
        used_names.add(name.lower())
        suite.definitions.append(
            ImportedTool(
                function=_return_empty,
                name=name,
                suite="data",
                effect="read",
                explicit_description=tool["description"],
                published_input=build_published_schema(tool["inputSchema"]),
                load_input=tool["inputSchema"].copy,
            )
        )
    return suite


def register_triggers(*suites: Suite) -> dict[str, Trigger]:
    app = func.FunctionApp()
    register(app, *suites, search=True)
    return {str(item.get_function_name()): item.get_user_function() for item in app.get_functions()}


def encode_payload(**arguments: Any) -> str:
    return json.dumps({"arguments": arguments})


def read_queries(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def read_tools(directory: Path) -> list[Json]:
    return list(json.loads((directory / "tools.json").read_bytes())["tools"])


async def measure_recall(directory: Path, splits: dict[str, list[Json]]) -> None:
    tools = read_tools(directory)
    suite = build_suite(tools)
    labels = {
        definition.name: tool["name"] for definition, tool in zip(suite.definitions, tools, strict=True)
    }
    if hybrid := load_settings().hybrid:
        from toolcrib.search.hybrid import write_vectors

        await write_vectors(
            hybrid, build_embedding_texts(item for item in suite.definitions if isinstance(item, Tool))
        )
    search = register_triggers(suite)["tool_tool_search"]
    for split, queries in splits.items():
        recalls, seconds = [], []
        for item in queries:
            started_at = perf_counter()
            response = await search(encode_payload(query=item["query"]))
            seconds.append(perf_counter() - started_at)
            found = json.loads(json.loads(response)["content"])["structuredContent"]["tools"]
            expected = set(item["tools"])
            recalls.append(len(expected & {labels[tool["name"]] for tool in found}) / len(expected))
        summary = f"recall@5 {statistics.mean(recalls):.3f}, median {statistics.median(seconds) * 1e3:.2f} ms"
        print(f"{directory.name:<11}{split:<12}{len(queries):>5} queries: {summary}", flush=True)


async def measure_latency(tools: list[Json], queries: list[Json]) -> None:
    plain = Suite("plain", pinned=True)
    plain.tool(effect="read")(get_order)
    suite = build_suite((tools * 2)[:5000])
    started_at = perf_counter()
    functions = register_triggers(suite, plain)
    registered = perf_counter()
    await functions["tool_tool_search"](encode_payload(query="first"))
    print(
        f"\n5,000 tools: register {registered - started_at:.2f} s, index {perf_counter() - registered:.2f} s"
    )
    order = {"order_id": "CMD-123456"}
    cases = [
        ("plain call", "get_order", [encode_payload(**order)] * 200),
        ("through call_tool", "call_tool", [encode_payload(name="get_order", arguments=order)] * 200),
        (
            "search, one step",
            "tool_search",
            [encode_payload(query=q["query"]) for q in queries if len(q["tools"]) == 1],
        ),
        (
            "search, several",
            "tool_search",
            [encode_payload(query=q["query"]) for q in queries if len(q["tools"]) > 1],
        ),
    ]
    times: dict[str, list[float]] = {label: [] for label, _, _ in cases}
    for _ in range(15):
        for label, name, payloads in cases:
            function = functions[f"tool_{name}"]
            for item in payloads:
                started_at = perf_counter()
                await function(item)
                times[label].append(perf_counter() - started_at)
    medians = {label: statistics.median(seconds) for label, seconds in times.items()}
    for label, seconds in medians.items():
        print(f"{label:<20}{seconds * 1e6:>6.0f} µs {seconds / medians['plain call']:>5.1f} plain calls")


def measure_tokens(tools: list[Json], queries: list[Json]) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(TOKENIZER, "tokenizer.json")).compile()

    def count_listing_tokens(client: Client) -> int:
        fields = [[tool[key] for key in keys] for tool in client.tools().values()]
        text = json.dumps([dict(zip(keys, item, strict=True)) for item in fields], separators=(",", ":"))
        return len(tokenizer.encode(text))

    keys = ("name", "description", "inputSchema")
    suite = build_suite(tools[:: len(tools) // 180][:180])
    search_client = Client(suite, search=True)
    responses = [search_client.call("tool_search", query=item["query"]).text for item in queries[:200]]
    response = statistics.mean(len(tokenizer.encode(text)) for text in responses)
    full_tokens, search_tokens = count_listing_tokens(Client(suite)), count_listing_tokens(search_client)
    print(
        f"\n180 tools, {TOKENIZER} tokens: listed {full_tokens:,}; "
        f"with search {search_tokens} + {response:.0f} a search"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--hybrid", action="store_true", help="recall alone, with embeddings")
    arguments = parser.parse_args()
    meta, seal = arguments.data / "metatool", arguments.data / "seal-tools"
    if not (meta.is_dir() and seal.is_dir()):
        parser.error(f"{arguments.data} must hold metatool and seal-tools.")
    single, held_out = read_queries(meta / "queries.jsonl"), read_queries(seal / "queries.jsonl")
    meta_splits = {
        "development": single[::5],
        "held out": [item for index, item in enumerate(single) if index % 5],
        "two tools": read_queries(meta / "queries_multi.jsonl"),
    }
    seal_splits = {"development": read_queries(seal / "queries_dev.jsonl"), "held out": held_out}

    with tempfile.TemporaryDirectory() as directory:
        os.environ["AZUREWEBJOBSSCRIPTROOT"] = directory
        os.environ["TOOLCRIB_SEARCH"] = "hybrid" if arguments.hybrid else "keyword"
        asyncio.run(measure_recall(meta, meta_splits))
        asyncio.run(measure_recall(seal, seal_splits))
        if not arguments.hybrid:
            asyncio.run(measure_latency(read_tools(seal), held_out))
            measure_tokens(read_tools(seal), held_out)


if __name__ == "__main__":
    main()
