"""What follows from a feature's decoder row: its neighbours, its effect on the next token, and other seeds' match."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pyarrow
import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.features.corpus import Corpus
from sae_pipeline.features.matching import SAME_FEATURE, nearest
from sae_pipeline.kernels.choice import largest_products
from sae_pipeline.models.tokens import read_token
from sae_pipeline.models.unembedding import unembedding

_LISTED = 8


def relations(decoder: Tensor, corpus: Corpus, other_seeds: Iterable[Tensor]) -> dict[str, pyarrow.Array]:
    """Columns of `features.parquet`."""
    directions, count = normalize(decoder), min(_LISTED + 1, len(decoder))
    cosines, others = (each.cpu().numpy() for each in largest_products(directions, directions, count))
    own = np.argmax((others == np.arange(len(others))[:, None]) | (np.arange(count) == count - 1), 1)
    is_other = np.arange(count) != own[:, None]
    columns = {"neighbours": _lists(len(others), feature=others[is_other].astype(np.int32), cosine=cosines[is_other])}
    matrix, name = _unembedding(corpus, decoder.shape[1])
    for column, sign in (("promotes", 1), ("suppresses", -1)):
        logits, tokens = torch.zeros(0), torch.zeros(0, dtype=torch.int64)
        if matrix is not None:
            logits, tokens = largest_products(sign * directions, matrix.to(decoder.device), min(_LISTED, len(matrix)))
        used, places = np.unique(tokens.cpu().flatten(), return_inverse=True)
        names = pyarrow.array(list(map(name, used.tolist())), pyarrow.string()).take(places)
        columns[column] = _lists(len(others), token=names, logit=sign * logits.cpu().flatten().numpy())
    found = [nearest(decoder, other.to(decoder.device))[0].cpu().numpy() for other in other_seeds]
    for column, values in (("seed_cosine", found), ("reproduced", [each >= SAME_FEATURE for each in found])):
        columns[column] = pyarrow.array(np.mean(values, 0) if found else [None] * len(others), pyarrow.float64())
    return columns


def _lists(count: int, **fields: Any) -> pyarrow.Array:
    """So many lists of equal length."""
    entries = pyarrow.StructArray.from_arrays(list(fields.values()), list(fields))
    return pyarrow.ListArray.from_arrays(np.arange(count + 1) * (len(entries) // count), entries)


def _unembedding(corpus: Corpus, width: int) -> tuple[Tensor | None, Callable[[int], str]]:
    for part in corpus.main:
        if part.trace and part.source in corpus.tokenizers and part.trace.batcher.spec.config.is_pretrained:
            tokenizer = corpus.tokenizers[part.source]
            matrix = unembedding(part.trace.batcher.spec.pretrained, width, len(tokenizer))
            return matrix, partial(read_token, tokenizer)
    return None, str
