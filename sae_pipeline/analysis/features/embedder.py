"""A small sentence embedder, which tells how close two words or phrases are in meaning."""

import threading
from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow

from sae_pipeline.analysis.features import tables
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError

_BATCH = 256
_MOST_TOKENS = 128
_SHORTEST_SPELLED = 4
_MOST_CACHED = 200_000
_ONE_AT_A_TIME = threading.Lock()
"""The server searches in several threads, and a tokenizer can be used by one."""


def unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-6))


def centre_of(vectors: np.ndarray) -> np.ndarray:
    """What any two words' embeddings share, and which so says nothing of either."""
    return np.asarray(vectors.sum(0) / max(vectors.any(1).sum(), 1), np.float32)


def centred(vectors: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Of length one. A text that could not be read stays zero."""
    return unit((vectors - centre) * vectors.any(1, keepdims=True))


class Embedder:
    def __init__(self, pretrained: Pretrained, cache: Path | None = None, runtime: Runtime | None = None) -> None:
        """`cache` is a file that keeps the embeddings, for the next SAE or version."""
        self.pretrained = pretrained
        self._cache = cache
        self._runtime = runtime or Runtime()
        self._known: dict[str, np.ndarray] = {}
        self._has_new = False
        if cache and cache.exists():
            table = tables.read(cache)
            vectors = (np.frombuffer(each, np.float16) for each in table["vector"].to_pylist())
            self._known = dict(zip(table["text"].to_pylist(), vectors, strict=True))

    @cached_property
    def _tokenizer(self) -> Any:
        return self.pretrained.tokenizer()

    @cached_property
    def _model(self) -> Any:
        import torch
        from transformers import AutoModel

        from sae_pipeline.engine.torch_state import torch_defaults
        from sae_pipeline.models.linear import use_quick_linear

        with torch_defaults():
            model = self.pretrained.load(AutoModel, dtype=torch.float32, use_kernels=False, trust_remote_code=False)
            use_quick_linear(model)
        if model.config.is_encoder_decoder or not hasattr(model.config, "vocab_size"):
            raise ConfigError(
                f"{self.pretrained.where}: {self.pretrained.name} is no text encoder. "
                "Name a sentence-transformers model."
            )
        return model.eval()

    def load(self) -> None:
        """Raises a `ConfigError` if the model cannot be had."""
        self._model(**self._tokenizer("word", return_tensors="pt", return_token_type_ids=False))

    def common_words(self, most: int) -> list[str]:
        """The whole words of its own vocabulary, which has the commonest first."""
        vocabulary = self._tokenizer.get_vocab()
        tokens = sorted(vocabulary, key=vocabulary.get)
        # WordPiece marks the tokens that go on with a word. The other kinds mark those that begin one.
        if not any(token.startswith("##") for token in tokens):
            tokens = [token[1:] for token in tokens if token[:1] in ("\u2581", "\u0120")] or tokens
        words = dict.fromkeys(token.lower() for token in tokens if token.isalpha() and len(token) > 2)
        return list(words)[:most]

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width], of length one, or zero for a text that it cannot read. There must be at least one."""
        with _ONE_AT_A_TIME:
            missing = [text for text in dict.fromkeys(texts) if text not in self._known]
            if missing:
                self._known |= self._embed_new(missing)
                self._has_new = True
        return np.array([self._known[text] for text in texts], np.float32)

    def _embed_new(self, texts: list[str]) -> dict[str, np.ndarray]:
        import torch

        encoded = self._tokenizer(texts, truncation=True, max_length=_MOST_TOKENS)["input_ids"]
        found = dict.fromkeys(texts, np.zeros(self._model.config.hidden_size, np.float16))
        readable = [pair for pair in zip(texts, encoded, strict=True) if self._can_read(*pair)]
        by_length = sorted(readable, key=lambda pair: len(pair[1]))
        progress = Progress(self._runtime.log, "Embedding", len(readable), "words")
        # Texts of one length need no padding.
        for _, alike in groupby(by_length, key=lambda pair: len(pair[1])):
            pairs = list(alike)
            for start in range(0, len(pairs), _BATCH):
                batch = dict(pairs[start : start + _BATCH])
                with torch.no_grad():
                    states = self._model(input_ids=torch.tensor(list(batch.values()))).last_hidden_state
                vectors = torch.nn.functional.normalize(states.float().mean(1)).half().numpy()
                found |= zip(batch, vectors, strict=True)
                progress.advance(len(batch))
        return found

    def _can_read(self, text: str, ids: list[int]) -> bool:
        """It has no tokens for a foreign script, or one for each letter. All such words would seem to mean the same."""
        known = sum(token not in self._special_ids for token in ids)
        return 0 < known < max(len(text), _SHORTEST_SPELLED)

    @cached_property
    def _special_ids(self) -> set[int]:
        return set(self._tokenizer.all_special_ids)

    def save(self) -> None:
        """Writes the newest embeddings to the cache."""
        if not self._cache or not self._has_new:
            return
        texts = list(self._known)[-_MOST_CACHED:]
        table = pyarrow.table({"text": texts, "vector": [self._known[text].tobytes() for text in texts]})
        self._cache.parent.mkdir(parents=True, exist_ok=True)
        temporary = durable.sibling(self._cache)
        tables.write(table, temporary)
        temporary.replace(self._cache)
