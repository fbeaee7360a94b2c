"""What follows from a feature's decoder row: its neighbours, its effect on the next token, and other seeds' match."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.features.corpus import Corpus
from sae_pipeline.analysis.features.matching import SAME_FEATURE, nearest
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.directions import Directions
from sae_pipeline.dictionary.large_matrices import row_blocks
from sae_pipeline.kernels.choice import largest_products
from sae_pipeline.models.tokens import read_token
from sae_pipeline.models.unembedding import unembedding

_LISTED = 8


def relations(
    sae: Sae, corpus: Corpus, sites: Sequence[TracedRows | None], other_seeds: Iterable[Tensor]
) -> dict[str, pyarrow.Array]:
    """Columns of `features.parquet`. `sites` are the paired ones."""
    directions = Directions.of(sae)
    count = min(_LISTED + 1, sae.latents)
    cosines, others = (each.numpy() for each in directions.nearest(directions, count))
    own = np.argmax((others == np.arange(len(others))[:, None]) | (np.arange(count) == count - 1), 1)
    is_other = np.arange(count) != own[:, None]
    columns = {"neighbours": _lists(len(others), feature=others[is_other].astype(np.int32), cosine=cosines[is_other])}
    if sae.wiring.is_cross_layer:  # all that it writes reaches the last hidden state
        summed = (
            sae.wiring.shaped(rows).sum(1, keepdim=True) for _, rows in row_blocks(sae.W_dec.data, sae.b_dec.device)
        )
        columns |= _token_effects(summed, sae, sites[-1:])
    else:
        first = next(filter(is_pretrained_on_text, (part.trace for part in corpus.main)), None)
        written = sites if len(sae.wiring.decoders) > 1 else sites[1:] or [first]
        by_site = (rows.view(len(rows), len(sae.wiring.decoders), -1) for _, rows in directions.blocks())
        columns |= _token_effects(by_site, sae, written)
    found = [nearest(directions, replace(directions, decoder=other))[0].numpy() for other in other_seeds]
    for column, values in (("seed_cosine", found), ("reproduced", [each >= SAME_FEATURE for each in found])):
        columns[column] = pyarrow.array(np.mean(values, 0) if found else [None] * len(others), pyarrow.float64())
    return columns


def _lists(count: int, **fields: Any) -> pyarrow.Array:
    """So many lists of equal length."""
    entries = pyarrow.StructArray.from_arrays(list(fields.values()), list(fields))
    return pyarrow.ListArray.from_arrays(np.arange(count + 1) * (len(entries) // count), entries)


def is_pretrained_on_text(trace: TracedRows | None) -> bool:
    return bool(trace and trace.batcher.spec.modality.has_tokens and trace.batcher.spec.config.is_pretrained)


def _token_effects(blocks: Iterable[Tensor], sae: Sae, traces: Sequence[TracedRows | None]) -> dict[str, pyarrow.Array]:
    """Each block is [latents, sites, width]. A latent is read at its strongest site, through that site's model."""
    matrices = []
    for trace in traces:
        matrix = None
        if trace and is_pretrained_on_text(trace):
            tokenizer = trace.batcher.spec.pretrained_tokenizer().tokenizer()
            matrix = unembedding(trace.batcher.spec.pretrained, sae.wiring.widths[-1], len(tokenizer))
        if matrix is None:
            nothing = {"token": pyarrow.array([], pyarrow.string()), "logit": np.zeros(0, np.float32)}
            return dict.fromkeys(("promotes", "suppresses"), _lists(sae.latents, **nothing))
        matrices.append(matrix.to(sae.b_dec.device))
    found = [_extreme_tokens(block, matrices) for block in blocks]
    logits, tokens = (torch.cat(each, 1) for each in zip(*found, strict=True))
    columns = {}
    for side, column in enumerate(("promotes", "suppresses")):
        used, places = np.unique(tokens[side].flatten(), return_inverse=True)
        names = pyarrow.array([read_token(tokenizer, token) for token in used.tolist()], pyarrow.string()).take(places)
        columns[column] = _lists(sae.latents, token=names, logit=logits[side].flatten().numpy())
    return columns


def _extreme_tokens(decoder: Tensor, unembeddings: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """[2, latents, count]: the logits and the tokens that are raised most, and those that are lowered most."""
    strongest = decoder.norm(dim=2).argmax(1).cpu()
    count = min(_LISTED, *map(len, unembeddings))
    logits = torch.zeros((2, len(decoder), count))
    tokens = torch.zeros((2, len(decoder), count), dtype=torch.int64)
    for site, matrix in enumerate(unembeddings):
        own = (strongest == site).nonzero()[:, 0]
        if len(own):
            directions = normalize(decoder[own, site])
            for side, sign in enumerate((1, -1)):
                values, found = (each.cpu() for each in largest_products(sign * directions, matrix, count))
                logits[side, own] = sign * values
                tokens[side, own] = found
    return logits, tokens
