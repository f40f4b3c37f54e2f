"""Hybrid ranking of tools, and the file of their precomputed vectors."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from toolcrib.config.settings import Hybrid
from toolcrib.search.embedders import Embedder, Vectors, build_embedder, compute_unit_vectors

log = logging.getLogger("toolcrib")

KEYWORD_WEIGHT = 0.25
NAME_WEIGHT = 0.3
MAX_SENTENCES = 8
_SENTENCE_END = re.compile(r"(?<=[.!?;])\s+")
FILE_FORMAT = 1
BATCH_SIZE = 64


class HybridRanker:
    """Ranks by semantic similarity plus keyword score. `texts` come from `build_embedding_texts`."""

    def __init__(self, settings: Hybrid, texts: Sequence[str]) -> None:
        self._settings = settings
        self._texts = texts
        self._file = VectorFile(settings.vectors)
        self._embedder: Embedder
        self._tool_vectors: Vectors

    async def load(self) -> None:
        self._embedder = await build_embedder(self._settings)
        vectors = await self._file.load_vectors(self._embedder, self._texts)
        combined = vectors[::2] + NAME_WEIGHT * vectors[1::2]
        self._tool_vectors = combined / np.linalg.norm(combined, axis=1, keepdims=True)

    async def rank_tools(self, query: str, keyword_scores: Sequence[float]) -> list[int]:
        """Return the index of every tool, highest score first."""
        query_vectors = await compute_unit_vectors(self._embedder, _expand_query(query))
        similarity = (self._tool_vectors @ query_vectors.T).max(axis=1)
        # The spread of cosines differs by model, so similarity is in standard deviations. BM25 is
        # not rescaled: it is high only when rare terms match, and then it should dominate.
        scores = similarity / (similarity.std() or 1) + KEYWORD_WEIGHT * np.asarray(keyword_scores)
        ranked: list[int] = np.argsort(-scores, kind="stable").tolist()
        return ranked


def _expand_query(query: str) -> list[str]:
    """Return the query and its sentences: a multi-step query's vector is similar to no single tool."""
    sentences = [sentence for sentence in _SENTENCE_END.split(query) if len(sentence.split()) >= 3]
    return list(dict.fromkeys([query, *sentences[:MAX_SENTENCES]]))


class VectorFile:
    """Precomputed vectors, keyed by a digest of the model and the text, so a stale one never matches."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._vectors: dict[str, Vectors] | None = None
        self._used_keys: list[str] = []
        self.computed_count = 0

    async def load_vectors(self, embedder: Embedder, texts: Sequence[str]) -> Vectors:
        """Return the vectors of `texts`, computing any that are missing. A retry resumes after a failure."""
        if self._vectors is None:
            self._vectors = await asyncio.to_thread(self._read_file)
        keys = [hashlib.sha256(f"{embedder.identity}\n{text}".encode()).hexdigest()[:32] for text in texts]
        missing = {key: text for key, text in zip(keys, texts, strict=True) if key not in self._vectors}
        missing_keys = list(missing)
        for start in range(0, len(missing_keys), BATCH_SIZE):
            batch = missing_keys[start : start + BATCH_SIZE]
            vectors = await compute_unit_vectors(embedder, [missing[key] for key in batch])
            self._vectors.update(zip(batch, vectors, strict=True))
            self.computed_count += len(batch)
        self._used_keys = sorted(set(keys))
        return np.stack([self._vectors[key] for key in keys])

    def save(self) -> None:
        """Write only the vectors that `load_vectors` last returned."""
        assert self._vectors is not None
        vectors = np.array([self._vectors[key] for key in self._used_keys], dtype=np.float16)
        temporary_path = self._path.with_suffix(".tmp.npz")
        np.savez(
            temporary_path, format=FILE_FORMAT, keys=np.array(self._used_keys, dtype="S"), vectors=vectors
        )
        temporary_path.replace(self._path)

    def _read_file(self) -> dict[str, Vectors]:
        try:
            with np.load(self._path, allow_pickle=False) as saved:
                if saved["format"] != FILE_FORMAT:
                    raise ValueError(f"it has format {saved['format']}")
                return dict(zip(saved["keys"].astype(str), saved["vectors"].astype(np.float32), strict=True))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            log.warning("%s cannot be read, so its vectors are computed again: %s", self._path, error)
            return {}


async def write_vectors(settings: Hybrid, texts: Sequence[str]) -> int:
    """Write the vectors of `texts` to `settings.vectors`. Return how many had to be computed."""
    file = VectorFile(settings.vectors)
    await file.load_vectors(await build_embedder(settings), texts)
    file.save()
    return file.computed_count
