"""What follows from a feature's decoder row: its neighbours, its effect on the next token, and other seeds' match."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.analysis.evaluation.tracing import TracedRows
from sae_pipeline.analysis.features.corpus import Corpus
from sae_pipeline.analysis.features.matching import SAME_FEATURE, nearest
from sae_pipeline.dictionary.base import Sae, evened
from sae_pipeline.kernels.choice import largest_products
from sae_pipeline.models.tokens import read_token
from sae_pipeline.models.unembedding import unembedding

_LISTED = 8


def relations(
    sae: Sae, corpus: Corpus, sites: Sequence[TracedRows | None], other_seeds: Iterable[Tensor]
) -> dict[str, pyarrow.Array]:
    """Columns of `features.parquet`. `sites` are the paired ones."""
    decoder = evened(sae, sae.W_dec.data)
    directions = normalize(decoder)
    count = min(_LISTED + 1, len(decoder))
    cosines, others = (each.cpu().numpy() for each in largest_products(directions, directions, count))
    own = np.argmax((others == np.arange(len(others))[:, None]) | (np.arange(count) == count - 1), 1)
    is_other = np.arange(count) != own[:, None]
    columns = {"neighbours": _lists(len(others), feature=others[is_other].astype(np.int32), cosine=cosines[is_other])}
    if sae.wiring.is_cross_layer:  # all that it writes reaches the last hidden state
        columns |= _token_effects(sae.wiring.shaped(sae.W_dec.data).sum(1, keepdim=True), sites[-1:])
    elif len(sae.wiring.decoders) > 1:
        columns |= _token_effects(sae.wiring.shaped(directions), sites)
    else:
        first = next(filter(is_pretrained_on_text, (part.trace for part in corpus.main)), None)
        columns |= _token_effects(directions[:, None], sites[1:] or [first])
    found = [nearest(decoder, evened(sae, other.to(decoder.device)))[0].cpu().numpy() for other in other_seeds]
    for column, values in (("seed_cosine", found), ("reproduced", [each >= SAME_FEATURE for each in found])):
        columns[column] = pyarrow.array(np.mean(values, 0) if found else [None] * len(others), pyarrow.float64())
    return columns


def _lists(count: int, **fields: Any) -> pyarrow.Array:
    """So many lists of equal length."""
    entries = pyarrow.StructArray.from_arrays(list(fields.values()), list(fields))
    return pyarrow.ListArray.from_arrays(np.arange(count + 1) * (len(entries) // count), entries)


def is_pretrained_on_text(trace: TracedRows | None) -> bool:
    return bool(trace and trace.batcher.spec.modality.has_tokens and trace.batcher.spec.config.is_pretrained)


def _token_effects(decoder: Tensor, traces: Sequence[TracedRows | None]) -> dict[str, pyarrow.Array]:
    """`decoder` is [latents, sites, width]. A latent is read at its strongest site, through that site's model."""
    strongest = decoder.norm(dim=2).argmax(1).cpu()
    count = _LISTED
    logits = torch.zeros((2, len(decoder), count))
    tokens = torch.zeros((2, len(decoder), count), dtype=torch.int64)
    for site, trace in enumerate(traces):
        matrix = None
        if trace and is_pretrained_on_text(trace):
            tokenizer = trace.batcher.spec.pretrained_tokenizer().tokenizer()
            matrix = unembedding(trace.batcher.spec.pretrained, decoder.shape[2], len(tokenizer))
        count = 0 if matrix is None else min(count, len(matrix))
        if not count or matrix is None:
            break
        own = (strongest == site).nonzero()[:, 0]
        if len(own):
            directions = normalize(decoder[own, site])
            matrix = matrix.to(decoder.device)
            for side, sign in enumerate((1, -1)):
                values, found = (each.cpu() for each in largest_products(sign * directions, matrix, count))
                logits[side, own, :count] = sign * values
                tokens[side, own, :count] = found
    columns = {}
    for side, column in enumerate(("promotes", "suppresses")):
        used, places = np.unique(tokens[side, :, :count].flatten(), return_inverse=True)
        names = pyarrow.array([read_token(tokenizer, token) for token in used.tolist()], pyarrow.string()).take(places)
        columns[column] = _lists(len(decoder), token=names, logit=logits[side, :, :count].flatten().numpy())
    return columns
