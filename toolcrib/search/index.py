"""Keyword search: BM25 over documents with weighted fields."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from heapq import nlargest
from math import ceil, log

# BM25's parameters: term frequency saturation, and length normalization.
_K1 = 1.2
_B = 0.75
# Term scores are rounded up to this many levels, so that sums are exact and near ties keep document order.
_SCORE_LEVELS = 2048


class SearchIndex[K: Hashable]:
    """An immutable keyword index, which threads may share.

    Args:
        documents: Maps each document's key to its fields' texts.
        weights: How many times a match in each field counts. The default is 1.

    Raises:
        ValueError: If a weight is not greater than 0.
    """

    def __init__(
        self, documents: Mapping[K, Mapping[str, str]], *, weights: Mapping[str, float] | None = None
    ) -> None:
        if any(weight <= 0 for weight in (weights or {}).values()):
            raise ValueError("A field's weight must be above 0. To ignore a field, leave it out.")
        self._keys = list(documents)
        postings = {}
        for term, frequencies in _compute_term_frequencies(documents, weights or {}).items():
            idf = log(1 + (len(documents) - len(frequencies) + 0.5) / (len(frequencies) + 0.5))
            postings[term] = {
                index: idf * frequency * (_K1 + 1) / (frequency + _K1)
                for index, frequency in frequencies.items()
            }
        self._scale = max((max(scores.values()) for scores in postings.values()), default=1) / _SCORE_LEVELS
        self._postings = {
            term: {index: ceil(score / self._scale) for index, score in scores.items()}
            for term, scores in postings.items()
        }

    def search(
        self, query: str, limit: int = 5, *, where: Callable[[K], bool] | None = None
    ) -> list[tuple[K, float]]:
        """Find the documents that share a term with `query`.

        Args:
            query: Keywords or a sentence.
            limit: The maximum number of results.
            where: Takes a key, and returns whether its document may be a result.

        Returns:
            Pairs of key and score, highest score first. Equal scores are in the order of the documents.
        """
        totals = self._sum_postings(query)
        candidates = sorted(totals)
        best = nlargest(limit, candidates, key=totals.__getitem__)
        # `where` may be slow, so it is applied to every candidate only if it rejects one of the best.
        if where and not all(where(self._keys[index]) for index in best):
            allowed = [index for index in candidates if where(self._keys[index])]
            best = nlargest(limit, allowed, key=totals.__getitem__)
        return [(self._keys[index], totals[index] * self._scale) for index in best]

    def compute_scores(self, query: str) -> list[float]:
        """Return the score of every document for `query`, in the order of the documents."""
        scores = [0.0] * len(self._keys)
        for index, total in self._sum_postings(query).items():
            scores[index] = total * self._scale
        return scores

    def _sum_postings(self, query: str) -> dict[int, int]:
        postings = [self._postings[term] for term in set(_extract_terms(query)) if term in self._postings]
        postings.sort(key=len)
        totals = postings.pop().copy() if postings else {}  # Copying is faster than adding.
        for scores in postings:
            for index, score in scores.items():
                totals[index] = totals.get(index, 0) + score
        return totals


def _compute_term_frequencies[K: Hashable](
    documents: Mapping[K, Mapping[str, str]], weights: Mapping[str, float]
) -> dict[str, dict[int, float]]:
    """Return each term's weighted frequency by document index, normalized by each field's average length."""
    fields: dict[str, dict[int, list[str]]] = defaultdict(dict)
    for index, document in enumerate(documents.values()):
        for name, text in document.items():
            if terms := _extract_terms(text):
                fields[name][index] = terms

    frequencies: dict[str, dict[int, float]] = defaultdict(dict)
    for name, terms_by_index in fields.items():
        average_length = sum(map(len, terms_by_index.values())) / len(terms_by_index)
        for index, terms in terms_by_index.items():
            weight = weights.get(name, 1) / (1 - _B + _B * len(terms) / average_length)
            for term, count in Counter(terms).items():
                frequencies[term][index] = frequencies[term].get(index, 0) + weight * count
    return frequencies


def _extract_terms(text: str) -> list[str]:
    from toolcrib.search.terms import extract_terms  # Compiling its patterns would slow every start-up.

    return extract_terms(text)
