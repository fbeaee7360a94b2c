"""Encoding stored rows in bounded chunks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.activations.storage.paired import PairedRows
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.placement import decode_sparse, sparse_form
from sae_pipeline.kernels.pattern import Pattern

_CHUNK_CODES = 1 << 22


class Coded(NamedTuple):
    start: int
    """Its first row's place among the indexes."""
    x: Tensor
    targets: Tensor
    """Both are flat, and the same unless it is a transcoder."""
    pattern: Pattern
    values: Tensor

    @torch.no_grad()
    def reconstruction(self, sae: Sae) -> Tensor:
        return sae.restore(decode_sparse(sae, self.pattern, self.values) + sae.b_dec.data, self.x)


def spread(total: int, most: int) -> NDArray[np.int64]:
    """Up to `most` indexes in order, one from each of as many equal stretches.

    Its place in a stretch is random, since a fixed stride would meet the same few patches of every image.
    """
    count = min(total, most)
    bounds = np.arange(count + 1) * total // max(count, 1)
    return np.random.default_rng(0).integers(bounds[:-1], bounds[1:])


def encode_rows(
    sae: Sae, rows: Activations, indexes: NDArray[np.int64], batch_size: int | None = None
) -> Iterator[Coded]:
    """As at inference, keeping only the codes that are not zero."""
    size = batch_size or max(_CHUNK_CODES // max(sae.latents, 8 * rows.width), 256)  # rows are copied several times
    for start in range(0, len(indexes), size):
        x = targets = rows[indexes[start : start + size]].to(sae.b_dec.device)
        with torch.no_grad():
            if isinstance(rows, PairedRows):
                targets = x[:, sae.wiring.targets]
                x = x[:, sae.wiring.inputs]
            dense = sae.encode(sae.wiring.shaped(x) if isinstance(rows, PairedRows) else x)
        yield Coded(start, x, targets, *sparse_form(dense))


def rows_at_once(sae: Sae) -> int:
    return max(_CHUNK_CODES // sae.latents, 256)


@torch.no_grad()
def predict(sae: Sae, x: Tensor) -> Tensor:
    """What the dictionary makes of flat inputs, flat and on their device. The codes are never all dense at once."""
    predicted = []
    for part in x.to(sae.b_dec).split(rows_at_once(sae)):
        inputs = sae.wiring.shaped(part) if len(sae.wiring.read_sites) > 1 else part
        predicted.append(Coded(0, part, part, *sparse_form(sae.encode(inputs))).reconstruction(sae))
    return torch.cat(predicted).to(x.device)
