"""Building `reports/<name>`."""

import math
import tempfile
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sae_pipeline.config.activations import PIXELS
from sae_pipeline.models.tokens import read_token
from sae_pipeline.models.unembedding import unembedding
from sae_pipeline.reports import features, pages, pictures
from sae_pipeline.reports.corpus import Corpus
from sae_pipeline.runtime import Progress, Runtime
from sae_pipeline.sae.base import Sae
from sae_pipeline.store.draft import Draft

_EXAMPLES_PER_FILE = 16
_LISTED = 8
_BUCKETS_PER_PRODUCT = 8


def build_report(
    draft: Draft, sae: Sae, corpus: Corpus, metrics: dict[str, Any], history: list[dict[str, float]], runtime: Runtime
) -> None:
    folder, table = draft.folder, []
    used = np.zeros(corpus.example_of[-1] + 1, bool)
    relations = _Relations(sae, corpus)
    with tempfile.TemporaryDirectory(dir=draft.work) as scratch:
        features.spill_codes(sae, corpus, Path(scratch), runtime)
        progress = Progress(runtime.log, "Writing features", sae.latents, "features")
        for bucket in range(math.ceil(sae.latents / features.BUCKET)):
            found = list(features.bucket_features(bucket, sae.latents, corpus, Path(scratch)))
            for latent, feature in enumerate(found, bucket * features.BUCKET):
                feature |= relations.of(latent)
                used[[example[0] for group in feature["groups"] for example in group]] = True
                table.append([feature["count"], feature["max"], feature["words"]])
            pages.write_data(folder, f"features-{bucket}", found)
            progress.advance(len(found))
    for file, examples in groupby(np.flatnonzero(used).tolist(), lambda example: example // _EXAMPLES_PER_FILE):
        pages.write_data(folder, f"examples-{file}", {example: corpus.describe(example) for example in examples})

    sources = sae.metadata["sources"]
    is_pixels = all(source.get("model") == PIXELS for source in sources.values())
    summary = {
        "rows": len(corpus.example_of),
        "kinds": sorted({"text" if source.get("text") else source["kind"] for source in sources.values()}),
        "bucket": features.BUCKET,
        "examplesPerFile": _EXAMPLES_PER_FILE,
        "ranges": features.RANGES,
        "atoms": _draw_atoms(sae, folder / "atoms.png") if is_pixels else None,
        "metrics": metrics,
        "history": history[:: max(len(history) // 300, 1)],
        "curves": pictures.CURVES,
        "features": table,
    }
    pages.write_data(folder, "summary", summary)
    static = ["style.css", "dom.js", "charts.js", "examples.js", "overview.js", "feature.js"]
    pages.write_page(folder, "report.html", static, name=draft.key.split("/")[1], sae=sae, sources=sources)
    pictures.draw_preview(history, metrics, folder / "preview.png")
    draft.manifest.details["alive"] = sum(count > 0 for count, *_ in table)
    draft.manifest.work = {"computed": len(corpus.example_of), "reused": 0}


class _Relations:
    """Nearest features, and promoted and suppressed tokens, worked out for a block of latents at a time."""

    def __init__(self, sae: Sae, corpus: Corpus) -> None:
        self._directions = torch.nn.functional.normalize(sae.W_dec.data)
        self._unembedding: Tensor | None = None
        self._names: dict[int, str] = {}
        self._block: dict[str, Any] = {}
        for part in corpus.parts:
            if part.trace and part.source in corpus.tokenizers and part.trace.batcher.spec.config.is_pretrained:
                self._tokenizer = corpus.tokenizers[part.source]
                matrix = unembedding(part.trace.batcher.spec.pretrained, sae.width, len(self._tokenizer))
                self._unembedding = None if matrix is None else matrix.to(self._directions.device)
                break

    def of(self, latent: int) -> dict[str, Any]:
        """Call it for each latent in order."""
        size = features.BUCKET * _BUCKETS_PER_PRODUCT
        if latent % size == 0:
            self._block = self._compute(latent, self._directions[latent : latent + size])
        return {key: lists[latent % size] for key, lists in self._block.items()}

    def _compute(self, first: int, own: Tensor) -> dict[str, Any]:
        cosines = own @ self._directions.T
        cosines.diagonal(first).fill_(-2)
        block = {"nearest": _largest(cosines, min(_LISTED, len(self._directions) - 1), int)}
        if self._unembedding is not None:
            logits, count = own @ self._unembedding.T, min(_LISTED, len(self._unembedding))
            block["promotes"] = _largest(logits, count, self._name)
            block["suppresses"] = _largest(logits, count, self._name, largest=False)
        return block

    def _name(self, token: int) -> str:
        if token not in self._names:
            self._names[token] = read_token(self._tokenizer, token)
        return self._names[token]


def _largest(scores: Tensor, count: int, name: Any, largest: bool = True) -> list[list[tuple[Any, float]]]:
    values, columns = (part.tolist() for part in scores.topk(count, largest=largest))
    return [
        [(name(column), round(value, 3)) for column, value in zip(*row, strict=True)]
        for row in zip(columns, values, strict=True)
    ]


def _draw_atoms(sae: Sae, path: Path) -> dict[str, int]:
    """One sheet of all decoder rows as patches, each scaled to its own largest value around grey."""
    side, columns = math.isqrt(sae.width // 3), math.ceil(math.sqrt(sae.latents))
    atoms = torch.zeros((columns * columns, sae.width))
    atoms[: sae.latents] = sae.W_dec.data / sae.W_dec.data.abs().amax(1, keepdim=True).clamp(min=1e-12)
    sheet = atoms.view(columns, columns, 3, side, side).permute(0, 3, 1, 4, 2).reshape(columns * side, -1, 3)
    Image.fromarray((127.5 + 127.5 * sheet).round().byte().numpy()).save(path)
    return {"columns": columns}
