"""Running texts that are longer than one window."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.config.activations import Site
from sae_pipeline.models.adapter import Items, ModelAdapter, ModelSpec
from sae_pipeline.models.hooks import capture
from sae_pipeline.models.positions import Layout, eligible, pool

Ids = NDArray[np.int32]


def frame_of(spec: ModelSpec) -> tuple[int, int]:
    """How many special tokens stand before and after a dataset's text."""
    if spec.text.get("unframed"):
        return 0, 0
    return len(spec.text.get("prefix", ())), len(spec.text.get("suffix", ()))


def as_embedded(spec: ModelSpec, documents: list[Ids], tokenizer: Callable[[], Any]) -> list[Ids]:
    """With a sentence embedder's own special tokens and prompt, in place of the dataset's."""
    embedding = spec.embedding
    if embedding is None:
        return documents
    before, after = frame_of(spec)
    return [embedding.framed(ids[before : len(ids) - after], tokenizer) for ids in documents]


def even_windows(spec: ModelSpec, document: Ids) -> list[Ids]:
    """They are of one length, so that none is a short tail."""
    embedding = spec.embedding
    longest = embedding.window if embedding else spec.text["context"]
    if len(document) <= longest:
        return [document]
    before, after = (len(embedding.head), len(embedding.tail)) if embedding else frame_of(spec)
    head, body, tail = np.split(document, [before, len(document) - after])
    count = -(-len(body) // (longest - before - after))
    return [np.concatenate([head, part, tail]) for part in np.array_split(body, count)]


def first_windows(spec: ModelSpec, items: Sequence[Any]) -> Sequence[Any]:
    """Items that are not whole documents stay as they are."""
    if not spec.takes_documents:
        return items
    return [even_windows(spec, document)[0] for document in items]


def with_later_windows(
    adapter: ModelAdapter, sites: Mapping[str, Site], documents: Sequence[Ids], batch: Items, signals: dict[str, Tensor]
) -> dict[str, Tensor]:
    """`signals` are those of the documents' first windows, which are `batch`.

    A longer document gets the mean of all its windows' rows at every position, so that pooling gives that mean.
    """
    spec = adapter.spec
    later = [(at, window) for at, ids in enumerate(documents) for window in even_windows(spec, ids)[1:]]
    if not later:
        return signals
    totals = _window_rows(adapter, batch, signals)
    size = len(batch) if adapter.accepts_padding else 1
    for start in range(0, len(later), size):
        owners, windows = zip(*later[start : start + size], strict=True)
        items = Items.of(spec, windows, [0] * len(windows))
        for name, rows in _window_rows(adapter, items, capture(adapter, sites, items)).items():
            for owner, row in zip(owners, rows, strict=True):
                totals[name][owner] += row
    window_counts = 1 + torch.bincount(torch.tensor([at for at, _ in later]), minlength=len(batch))
    combined = {}
    for name, signal in signals.items():
        counts = window_counts.to(signal.device).view(-1, 1, 1, 1)
        combined[name] = torch.where(counts > 1, totals[name] / counts, signal.float())
    return combined


def _window_rows(adapter: ModelAdapter, items: Items, signals: dict[str, Tensor]) -> dict[str, Tensor]:
    """[items, 1, 1, width] at each site."""
    rows = {}
    for name, signal in signals.items():
        mask = eligible(adapter.spec, Layout.of(adapter, name, signal, items), items)
        rows[name] = pool(signal, mask[:, None].to(signal.device))
    return rows
