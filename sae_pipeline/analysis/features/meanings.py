"""What each feature means, as a vector of the sentence embedder. Search by meaning compares a query with these."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from safetensors import safe_open
from safetensors.numpy import save

from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.analysis.features.embedder import Embedder, centre_of, centred, unit
from sae_pipeline.analysis.features.words import content_words, is_content_word
from sae_pipeline.engine.store.manifest import check_format

FORMAT = 1
RELATED = 0.4
"""The least closeness at which a feature counts as a match."""
MOST_RELATED = 32
_COMMON_WORDS_PER_FEATURE = 32
"""A small dictionary is searched with fewer of the common words, so that the work is in proportion."""
_MOST_COMMON_WORDS = 20_000
_WORDS_USED = 6
_MOST_QUERY_WORDS = 64
_PRODUCTS_PER_CHUNK = 1 << 24
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


def common_words(embedder: Embedder, latents: int) -> list[str]:
    most = min(_COMMON_WORDS_PER_FEATURE * latents, _MOST_COMMON_WORDS)
    return list(filter(is_content_word, embedder.common_words(most)))


def _weighted_terms(row: Mapping[str, Any]) -> dict[str, float]:
    """The words and phrases that a feature's meaning is the mean of. Its label counts most."""
    label = row["label"] or ""
    if row["by"] != "embedded":
        named = [label, label, row["note"] or ""]
    else:
        named = [json.loads(quoted) for quoted in _QUOTED.findall(label)]
        theme, colon, _ = label.partition('"')[0].partition(":")
        if colon or not named:
            named.insert(0, theme.rpartition("about ")[2])
    weights = dict[str, float]()
    for terms in (named, row["words"][:_WORDS_USED]):
        for place, term in enumerate(terms, 1):
            term = term.strip().lower()
            if any(map(str.isalnum, term)):
                weights[term] = weights.get(term, 0) + 1 / place
    return weights


def write_meanings(rows: Sequence[Mapping[str, Any]], embedder: Embedder, folder: Path) -> None:
    """Each row has a feature's `label`, `by`, `note` and `words`. It writes nothing if they are all empty."""
    weighted = list(map(_weighted_terms, rows))
    terms = list(dict.fromkeys(term for own in weighted for term in own))
    if not terms:
        return
    own_words = (word for term in terms for word in content_words(term))
    words = sorted({*common_words(embedder, len(rows)), *own_words}) or terms
    word_vectors = embedder.embed(words)
    centre = centre_of(word_vectors)
    term_vectors = dict(zip(terms, centred(embedder.embed(terms), centre), strict=True))
    vectors = np.zeros((len(rows), len(centre)), np.float32)
    for feature, own in enumerate(weighted):
        for term, weight in own.items():
            vectors[feature] += weight * term_vectors[term]
    stored = unit(vectors).astype(np.float16)
    (folder / schemas.MEANINGS).write_bytes(save({"features": stored, "centre": centre}, {"format": str(FORMAT)}))
    matches = _word_matches(words, centred(word_vectors, centre), stored.astype(np.float32))
    tables.write(matches, folder / schemas.WORD_MATCHES)


def _word_matches(words: list[str], word_vectors: np.ndarray, feature_vectors: np.ndarray) -> pyarrow.Table:
    """Each word's closest features, for the report, which has no embedder."""
    rows = []
    size = max(_PRODUCTS_PER_CHUNK // len(feature_vectors), 1)
    for start in range(0, len(words), size):
        chunk = word_vectors[start : start + size] @ feature_vectors.T
        for word, closeness in zip(words[start : start + size], chunk, strict=True):
            found = closest(closeness)
            if found:
                rows.append({"word": word, "features": list(found), "closeness": list(found.values())})
    return pyarrow.Table.from_pylist(rows, schemas.WORD_MATCH)


def closest(closeness: np.ndarray) -> dict[int, float]:
    """The features that count as related, the closest first."""
    related = np.flatnonzero(closeness >= RELATED)
    best = related[np.argsort(-closeness[related], kind="stable")[:MOST_RELATED]]
    return {feature: round(float(closeness[feature]), 2) for feature in best.tolist()}


class Meanings:
    def __init__(self, path: Path, embedder: Embedder) -> None:
        self._embedder = embedder
        with safe_open(path, "numpy") as file:
            check_format(int(file.metadata()["format"]), FORMAT, path)
            self._vectors = file.get_tensor("features").astype(np.float32)
            self._centre = file.get_tensor("centre")

    def closeness(self, query: str) -> np.ndarray:
        """By feature: the mean of its cosines to the whole query, and to the closest of the query's words."""
        texts = [query.lower(), *content_words(query)[:_MOST_QUERY_WORDS]]
        cosines = centred(self._embedder.embed(texts), self._centre) @ self._vectors.T
        to_words = cosines[1:] if len(texts) > 1 else cosines
        return np.asarray((cosines[0] + to_words.max(0)) / 2)
