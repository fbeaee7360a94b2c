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
RELATED = 0.33
"""The least closeness at which a feature counts as a match."""
MOST_RELATED = 32
_COMMON_WORDS_PER_FEATURE = 32
"""A small dictionary is searched with fewer of the common words, so that the work is in proportion."""
_MOST_COMMON_WORDS = 20_000
_WORDS_USED = 6
_MOST_QUERY_WORDS = 64
_PRODUCTS_PER_CHUNK = 1 << 24
_WEIGHT_OF_SURROUNDINGS = 0.3
_LENGTH_IF_UNRELIABLE = 0.85
_SURROUNDINGS = re.compile(r",? (?:after|before|in text about|at the start of a|in the \w+'s turns)\b")
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')


def _split_label(label: str) -> tuple[str, str]:
    """What a built-in label says the feature fires on, and what it says of the surroundings."""
    outside_quotes = _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), label)
    found = _SURROUNDINGS.search(outside_quotes)
    return (label[: found.start()], label[found.start() :]) if found else (label, "")


def common_words(embedder: Embedder, latents: int) -> list[str]:
    most = min(_COMMON_WORDS_PER_FEATURE * latents, _MOST_COMMON_WORDS)
    return list(filter(is_content_word, embedder.common_words(most)))


def _weighted_terms(row: Mapping[str, Any]) -> dict[str, float]:
    """The words and phrases that a feature's meaning is the mean of. Its label counts most."""
    label = row["label"] or ""
    if row["by"] == "embedded":
        own, surroundings = map(_terms_of, _split_label(label))
    else:
        own = [label, label, row["note"] or ""]
        surroundings = []
    weights = dict[str, float]()
    for terms, weight in ((own, 1.0), (row["words"][:_WORDS_USED], 1.0), (surroundings, _WEIGHT_OF_SURROUNDINGS)):
        for place, term in enumerate(filter(None, terms), 1):
            term = term.strip().lower()
            weights[term] = weights.get(term, 0) + weight / place
    return weights


def _terms_of(clause: str) -> list[str]:
    """Of a built-in label: the name of its theme, if it has one, and its quoted words."""
    theme, colon, _ = clause.partition('"')[0].partition(":")
    quoted = [json.loads(each) for each in _QUOTED.findall(clause)]
    return [theme.rpartition("about ")[2], *quoted] if colon else quoted


def write_meanings(rows: Sequence[Mapping[str, Any]], embedder: Embedder, folder: Path) -> None:
    """Each row has a feature's `label`, `by`, `reliable`, `note` and `words`. Without any words, it writes nothing."""
    weighted = list(map(_weighted_terms, rows))
    terms = list(dict.fromkeys(term for own in weighted for term in own if any(map(str.isalnum, term))))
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
            vectors[feature] += weight / sum(own.values()) * term_vectors.get(term, 0)
    # The mean of unrelated terms is short. It stays a little shorter, so that a feature of one meaning is found first.
    lengths = np.linalg.norm(vectors, axis=1) ** 0.35
    lengths[[row["reliable"] is False for row in rows]] *= _LENGTH_IF_UNRELIABLE
    stored = (unit(vectors) * lengths[:, None]).astype(np.float16)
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
