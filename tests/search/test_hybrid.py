import shutil
import time
from dataclasses import replace
from importlib.util import find_spec

import pytest

from tests.support import run_cli, skip_unless
from tests.support.backend import Backend, respond, stall
from toolcrib.config import settings
from toolcrib.search import finder
from toolcrib.testing import Client

pytestmark = pytest.mark.slow

APP = """
import azure.functions as func
from toolcrib import Suite, register

suite, app = Suite("s"), func.FunctionApp()
suite.tool(effect="read", name="forecast", description="Say what the weather will be.")(lambda: "")
suite.tool(effect="read", name="refund", description="Pay back an order.")(lambda: "")
suite.tool(effect="read", name="radar", description="Show the weather.", roles=["pilot"])(lambda: "")
register(app, suite, search=True)
"""
TOPICS = [("weather", "umbrella", "forecast", "radar"), ("order", "reimburse", "refund")]


@pytest.fixture(autouse=True)
def _require_hybrid_extra():
    skip_unless(find_spec("numpy"), "The hybrid extra is not installed.")


def build_embedding_handler(model="text-embedding-3-small"):
    def handle_request(request):
        assert (request.path, request.headers["api-key"]) == ("/openai/v1/embeddings", "a-key-for-tests")
        assert request.json()["model"] == "vectors"
        data = [
            {"index": index, "embedding": [0.1 + any(word in text for word in topic) for topic in TOPICS]}
            for index, text in enumerate(request.json()["input"])
        ]
        respond({"model": model, "data": data[::-1]})(request)

    return handle_request


@pytest.fixture
def backend(monkeypatch):
    with Backend(build_embedding_handler()) as backend:
        monkeypatch.setenv("TOOLCRIB_SEARCH", "hybrid")
        monkeypatch.setenv("TOOLCRIB_EMBEDDING_ENDPOINT", backend.url)
        monkeypatch.setenv("TOOLCRIB_EMBEDDING_MODEL", "vectors")
        monkeypatch.setenv("TOOLCRIB_EMBEDDING_KEY", "a-key-for-tests")
        yield backend


def build_client(directory, source=APP):
    namespace = {}
    exec(source, namespace)
    client = Client(namespace["app"])
    client.server.settings = replace(
        client.server.settings, hybrid=settings.load_settings(directory=directory).hybrid
    )
    return client


def search_tools(client, query):
    return [tool["name"] for tool in client.call("tool_search", query=query).data["tools"]]


def run_embed_command(directory):
    (directory / "function_app.py").write_text(APP)
    return run_cli("embed", cwd=directory)


def pop_embedded_texts(backend):
    texts = [text for request in backend.requests for text in request.json()["input"] if ":" in text]
    backend.requests.clear()
    return texts


def test_a_deployment_ranks_usable_tools_by_similarity(backend, tmp_path):
    client = build_client(tmp_path)
    assert search_tools(client, "umbrella") == ["forecast", "refund"]
    assert search_tools(client, "reimburse") == ["refund", "forecast"]


def test_precomputed_vectors_match_only_the_same_text_and_model(backend, tmp_path, caplog):
    assert "covers 3 tools" in run_embed_command(tmp_path).stdout
    assert len(pop_embedded_texts(backend)) == 3

    assert search_tools(build_client(tmp_path, APP.replace("Pay back", "Repay")), "umbrella")[0] == "forecast"
    assert pop_embedded_texts(backend) == ["refund: Repay an order."]

    backend.on("*", build_embedding_handler("another-model"))
    search_tools(build_client(tmp_path), "umbrella")
    assert len(pop_embedded_texts(backend)) == 3

    (tmp_path / "tool-vectors.npz").write_text("not vectors")
    assert search_tools(build_client(tmp_path), "umbrella")[0] == "forecast"
    assert "cannot be read" in caplog.text


@pytest.mark.parametrize("was_available", [False, True])
@pytest.mark.parametrize(
    "failing_handler",
    [respond(status=503), respond({"model": "m", "data": []}), stall(build_embedding_handler())],
)
def test_without_the_embedder_search_is_by_keyword(
    backend, tmp_path, caplog, monkeypatch, was_available, failing_handler
):
    client = build_client(tmp_path)
    assert not was_available or search_tools(client, "umbrella")
    with monkeypatch.context() as patch:
        patch.setattr(finder, "EMBEDDING_TIMEOUT_SECONDS", 0.1)
        backend.on("*", failing_handler)
        assert (search_tools(client, "weather"), search_tools(client, "umbrella")) == (["forecast"], [])
    assert "by keyword" in caplog.text

    backend.on("*", build_embedding_handler())
    backend.release()
    deadline = time.monotonic() + 30
    while not search_tools(client, "umbrella"):
        assert time.monotonic() < deadline
        client.advance(finder.COOLDOWN_SECONDS)


def test_the_command_reports_an_embedding_failure(backend, tmp_path):
    backend.on("*", respond(status=401))
    result = run_embed_command(tmp_path)
    assert (result.returncode, "Cannot embed with vectors" in result.stderr) == (1, True)
    assert not (tmp_path / "tool-vectors.npz").exists()


def test_a_local_model_loads_by_hub_name_or_directory(tmp_path, monkeypatch):
    skip_unless(find_spec("onnxruntime"), "onnxruntime is not installed; it has no build for Python 3.15.")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        files = [
            hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
        ]
    except OSError:
        skip_unless(False, "The embedding model cannot be downloaded.")
    (tmp_path / "model").mkdir()
    for file in files:
        shutil.copy(file, tmp_path / "model")
    monkeypatch.setenv("TOOLCRIB_SEARCH", "hybrid")
    monkeypatch.setattr(finder, "EMBEDDING_TIMEOUT_SECONDS", 25)
    for model in ("", str(tmp_path / "model")):
        monkeypatch.setenv("TOOLCRIB_EMBEDDING_MODEL", model)
        client = build_client(tmp_path)
        assert [search_tools(client, query)[0] for query in ("is rain coming", "return money")] == [
            "forecast",
            "refund",
        ]


@pytest.mark.parametrize(
    ("values", "expected_name"),
    [
        ({"TOOLCRIB_SEARCH": "vector"}, "TOOLCRIB_SEARCH"),
        ({"TOOLCRIB_EMBEDDING_MODEL": "./missing"}, "TOOLCRIB_EMBEDDING_MODEL"),
        ({"TOOLCRIB_EMBEDDING_ENDPOINT": "https://a.example"}, "TOOLCRIB_EMBEDDING_MODEL"),
        ({"TOOLCRIB_EMBEDDING_ENDPOINT": "http://a.example"}, "TOOLCRIB_EMBEDDING_ENDPOINT"),
    ],
)
def test_an_invalid_setting_is_named(tmp_path, values, expected_name):
    with pytest.raises(settings.SettingsError, match=expected_name):
        settings.load_settings({"TOOLCRIB_SEARCH": "Hybrid"} | values, tmp_path)
