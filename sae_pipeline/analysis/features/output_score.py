"""The output score of Arad et al. (2025): whether adding a feature makes the model say the tokens that it promotes.

A feature that reads the input scores near 0, however clear its examples are. One that steers scores near 1.
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import pyarrow
import torch
from torch import Tensor

from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.features.corpus import Corpus
from sae_pipeline.analysis.features.relations import is_pretrained_on_text
from sae_pipeline.config.activations import Site
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.engine.hub.id_tokenizer import knows_only_ids
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.kernels.choice import largest_products
from sae_pipeline.models.adapter import Items, ModelAdapter
from sae_pipeline.models.hooks import capture, from_rows, intercept, to_rows
from sae_pipeline.models.loading import load_to_measure
from sae_pipeline.models.unembedding import unembedding

PROMPT = "In my experience,"
PROMOTED_TOKENS = 20
STRENGTH = 10
"""What is added, as a multiple of the largest code at the prompt's last position."""
_LOGITS_PER_BATCH = 1 << 24
_MOST_PER_BATCH = 256


@torch.no_grad()
def output_scores(
    sae: Sae, corpus: Corpus, sites: Sequence[TracedRows | None], is_wanted: np.ndarray, runtime: Runtime
) -> pyarrow.Array:
    """The column `steers`. It is null where not wanted, and unless the SAE is on a causal model's single tokens."""
    scores = np.full(sae.latents, np.nan, np.float32)
    read = next(filter(is_pretrained_on_text, (part.trace for part in corpus.main)), None)
    written = sites[1] if len(sites) > 1 else read
    if (
        is_wanted.any()
        and read
        and written
        and len(sae.wiring.decoders) == 1
        and _is_one_model_on_tokens(read, written)
    ):
        wanted = np.flatnonzero(is_wanted)
        scores[wanted] = _scores(sae, read, written.provenance.site, torch.from_numpy(wanted), runtime)
    return pyarrow.array(scores, mask=np.isnan(scores))


def _is_one_model_on_tokens(read: TracedRows, written: TracedRows) -> bool:
    is_on_tokens = read.batcher.spec.config.positions not in ("class", "pooled")
    return is_on_tokens and read.provenance.identity == written.provenance.identity


def _scores(sae: Sae, read: TracedRows, written: Site, latents: Tensor, runtime: Runtime) -> np.ndarray | float:
    spec = read.batcher.spec
    device = sae.b_dec.device
    tokenizer = spec.pretrained_tokenizer().tokenizer()
    if knows_only_ids(tokenizer):
        return np.nan
    matrix = unembedding(spec.pretrained, sae.W_dec.shape[1], len(tokenizer))
    prompt = [*spec.text["prefix"], *tokenizer(PROMPT, add_special_tokens=False)["input_ids"]][: spec.text["context"]]
    if matrix is None or len(prompt) < 2:
        return np.nan
    matrix = matrix.to(device)
    count = min(PROMOTED_TOKENS, len(matrix))
    promoted = torch.cat([largest_products(rows, matrix, count)[1] for _, rows in Directions.of(sae).blocks(latents)])

    adapter = load_to_measure(spec, str(device), read.provenance.precision)
    ids = torch.tensor([prompt])
    items = Items(ids, [0], torch.tensor([len(prompt)]))
    x = capture(adapter, {"read": read.provenance.site}, items)["read"][0, 0, -1:].float().to(device)
    amount = STRENGTH * sae.encode(x).abs().max() * sae.decoded_scale(x)

    batch_size = min(max(_LOGITS_PER_BATCH // len(matrix), 1), _MOST_PER_BATCH, len(latents))
    steered = _SteeredPrompt(adapter, written, ids.expand(batch_size, -1))
    progress = Progress(runtime.log, "Measuring output scores", len(latents), "features")
    scores = []
    for numbers, tokens in zip(latents.split(batch_size), promoted.split(batch_size), strict=True):
        vectors = amount * sae.W_dec.data[numbers].to(device)
        probabilities = steered.next_token_logits(vectors)[:, : len(matrix)].softmax(1)
        best = probabilities.gather(1, tokens.to(probabilities.device)).amax(1)
        rank = (probabilities > best[:, None]).sum(1)
        scores.append((best * (1 - rank / len(matrix))).cpu())
        progress.advance(len(vectors))
    return torch.cat(scores).numpy()


class _SteeredPrompt:
    """A batch of copies of the prompt. Only its last token is changed, so the earlier ones are run once."""

    def __init__(self, adapter: ModelAdapter, site: Site, ids: Tensor) -> None:
        self._adapter = adapter
        self._site = site
        self._ids = ids.to(adapter.device)
        earlier = adapter.module(input_ids=self._ids[:, :-1], use_cache=True)
        self._cache: Any = getattr(earlier, "cache", None)

    def next_token_logits(self, vectors: Tensor) -> Tensor:
        """[vectors, vocabulary], with each vector added to the last position of one copy."""

        def add(signal: Tensor) -> Tensor:
            rows = to_rows(signal, self._site).to(torch.float32, copy=True)
            rows[: len(vectors), -1] += vectors.to(rows.device)
            return from_rows(rows, signal, self._site)

        if self._cache is None:
            inputs = {"input_ids": self._ids, "use_cache": False}
        else:
            inputs = {"input_ids": self._ids[:, -1:], "cache": deepcopy(self._cache), "use_cache": True}
        with intercept(self._adapter.find(self._site.module), self._site, add):
            logits: Tensor = self._adapter.module(**inputs).logits
        return logits[: len(vectors), -1].float()
