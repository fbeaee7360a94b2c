"""CKNNA (Huh et al., 2024): whether rows that are neighbours have codes that are neighbours."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy import sparse

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import encode_rows
from sae_pipeline.dictionary.base import Sae, evened

MOST_ROWS = 10_000
NEIGHBOURS = 10
_BLOCK = 1024


def cknna_of_rows(sae: Sae, rows: Activations, indexes: np.ndarray) -> float | None:
    """Rows are centred as for training, or the largest would be everyone's neighbours."""
    if len(indexes) <= NEIGHBOURS + 3:
        return None
    shift, scale = rows.stats.transform(sae.config.mean_center)
    inputs = []
    codes = []
    for coded in encode_rows(sae, rows, indexes):
        values, *places = (each.cpu().numpy() for each in (coded.values, coded.pattern.rows, coded.pattern.latents))
        codes.append(sparse.csr_array((values, places), (len(coded.x), sae.latents)))
        inputs.append(evened(sae, coded.x.cpu() - shift[sae.wiring.inputs]) * scale)
    return cknna(torch.cat(inputs), sparse.vstack(codes, format="csr"))


def cknna(x: torch.Tensor, codes: sparse.csr_array) -> float | None:
    """The kernels are never whole in memory: only each row's nearest are kept."""
    transposed = codes.T.tocsr()
    of_rows, near_rows = _nearest(lambda block: x[block] @ x.T, len(x))
    of_codes, near_codes = _nearest(lambda block: torch.from_numpy((codes[block] @ transposed).toarray()), len(x))
    own = _hsic(of_rows, of_rows) * _hsic(of_codes, of_codes)
    if own > 0:
        return _hsic(of_rows * near_codes, of_codes * near_rows) / math.sqrt(own)
    return None


def _nearest(kernel: Callable[[slice], torch.Tensor], count: int) -> tuple[sparse.csr_array, sparse.csr_array]:
    """The kernel's largest values in each row, off the diagonal; and ones in those places."""
    found = []
    for start in range(0, count, _BLOCK):
        block = kernel(slice(start, start + _BLOCK))
        block.diagonal(start).fill_(-math.inf)
        found.append(block.topk(NEIGHBOURS))
    values, columns = (torch.cat(parts).flatten().numpy() for parts in zip(*found, strict=True))
    places = (np.arange(count).repeat(NEIGHBOURS), columns)
    shape = (count, count)
    kept, mask = (sparse.csr_array((each, places), shape, float) for each in (values, np.ones_like(values)))
    return kept, mask


def _hsic(p: sparse.csr_array, q: sparse.csr_array) -> float:
    """The unbiased estimate (Song et al., 2012), for kernels with zero diagonals."""
    n: int = p.shape[0]
    total = (p * q.T).sum() + p.sum() * q.sum() / ((n - 1) * (n - 2)) - 2 * (p.sum(0) @ q.sum(1)) / (n - 2)
    return float(total) / (n * (n - 3))
