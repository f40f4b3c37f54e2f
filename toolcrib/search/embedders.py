"""Text embeddings for hybrid search, from an Azure OpenAI deployment or a local model."""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from toolcrib.config.settings import Hybrid
from toolcrib.http.client import HttpClient
from toolcrib.http.credentials import ApiKey, ManagedIdentity

type Vectors = NDArray[np.float32]

KEY_SETTING = "TOOLCRIB_EMBEDDING_KEY"
MAX_TOKENS = 256
_SCOPE = "https://cognitiveservices.azure.com/.default"


class Embedder(Protocol):
    identity: str
    """Identifies the model: it changes whenever the vectors would."""

    async def embed_texts(self, texts: Sequence[str]) -> Vectors: ...


async def build_embedder(settings: Hybrid) -> Embedder:
    if settings.endpoint:
        return await AzureOpenAI.load(settings.endpoint, str(settings.model))
    return await LocalModel.load(settings.model)


async def compute_unit_vectors(embedder: Embedder, texts: Sequence[str]) -> Vectors:
    vectors = await embedder.embed_texts(texts)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    if not (np.isfinite(lengths).all() and lengths.all()):
        raise ValueError("The model returned a vector that is zero or not finite.")
    normalized: Vectors = (vectors / lengths).astype(np.float32)
    return normalized


class _Embedding(BaseModel):
    index: int
    embedding: list[float]


class _EmbeddingList(BaseModel):
    model: str
    data: list[_Embedding]


class AzureOpenAI:
    """An Azure OpenAI embedding deployment."""

    def __init__(self, endpoint: str, deployment: str) -> None:
        has_key = os.environ.get(KEY_SETTING, "").strip()
        self._client = HttpClient(
            endpoint.rstrip("/").removesuffix("/openai/v1"),
            credential=ApiKey(KEY_SETTING, "api-key") if has_key else ManagedIdentity(_SCOPE),
            name="the embedding model",
            breaker=False,  # `ToolFinder` has its own cooldown after a failure.
        )
        self._deployment = deployment
        self.identity = ""

    @classmethod
    async def load(cls, endpoint: str, deployment: str) -> AzureOpenAI:
        """Send one request to identify the model, which the deployment's name does not."""
        embedder = cls(endpoint, deployment)
        await embedder.embed_texts(["tool"])
        return embedder

    async def embed_texts(self, texts: Sequence[str]) -> Vectors:
        body = {"model": self._deployment, "input": texts}
        response = await self._client.post("/openai/v1/embeddings", json=body, writes=False)
        embeddings = response.parse(_EmbeddingList)
        by_index = {item.index: item.embedding for item in embeddings.data}
        vectors = np.array([by_index[index] for index in range(len(texts))], dtype=np.float32)
        identity = f"openai:{embeddings.model}:{vectors.shape[1]}"
        self.identity = self.identity or identity
        if identity != self.identity:
            raise ValueError(f"The deployment's model is now {embeddings.model}. Restart the app to use it.")
        return vectors


class LocalModel:
    """A sentence-transformers model in ONNX format, run in this process.

    `model` is a directory or a Hugging Face model name. The constructor blocks, and may download files.
    """

    def __init__(self, model: Path | str) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Both are read on import.
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        import onnxruntime  # type: ignore[import-untyped]
        from tokenizers import Tokenizer, Truncation

        onnxruntime.disable_telemetry_events()
        weights, vocabulary = (
            _find_model_files(model) if isinstance(model, Path) else _download_model_files(model)
        )
        # A content digest, so that a model replaced under the same name gets new vectors.
        self.identity = f"onnx:{_compute_file_digest(weights)}:{_compute_file_digest(vocabulary)}"
        tokenizer = Tokenizer.from_file(str(vocabulary))
        tokenizer.padding = None
        tokenizer.truncation = Truncation(max_length=MAX_TOKENS)
        self._tokenizer = tokenizer.compile()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # More threads would busy-wait on the cores that serve calls.
        self._session = onnxruntime.InferenceSession(str(weights), options, ["CPUExecutionProvider"])
        self._input_names = [model_input.name for model_input in self._session.get_inputs()]

    @classmethod
    async def load(cls, model: Path | str) -> Self:
        return await asyncio.to_thread(cls, model)

    async def embed_texts(self, texts: Sequence[str]) -> Vectors:
        return await asyncio.to_thread(lambda: np.stack([self._embed_text(text) for text in texts]))

    def _embed_text(self, text: str) -> Any:
        """Texts are not batched: on a CPU, padding costs more than batching saves."""
        encoded = self._tokenizer.encode(text)
        inputs = {
            "input_ids": encoded.ids,
            "attention_mask": encoded.attention_mask,
            "token_type_ids": encoded.type_ids,
        }
        feed = {name: np.array([inputs[name]], dtype=np.int64) for name in self._input_names}
        output = self._session.run(None, feed)[0][0]
        return output.mean(axis=0) if output.ndim == 2 else output


def _find_model_files(directory: Path) -> tuple[Path, Path]:
    vocabulary = directory / "tokenizer.json"
    for weights in (directory / "model.onnx", directory / "onnx/model.onnx"):
        if weights.is_file() and vocabulary.is_file():
            return weights, vocabulary
    raise FileNotFoundError(f"{directory} must contain tokenizer.json, and model.onnx or onnx/model.onnx.")


def _download_model_files(name: str) -> tuple[Path, Path]:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "onnx/model.onnx")), Path(hf_hub_download(name, "tokenizer.json"))


def _compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
