"""Metrics of the decoder alone."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.analysis.evaluation.coding import spread

DUPLICATE = 0.9
"""The decoder cosine above which two latents are near-duplicates."""
_MOST_JUDGED = 8192
"""Each is compared with the whole dictionary, so judging all would take time in the square of its size."""


def decoder_overlap(decoder: Tensor) -> float:
    """The mean squared cosine between distinct rows, through the [d, d] Gram matrix, which has the same norm."""
    unit = normalize(decoder.float())
    gram = (unit.T @ unit).cpu().double()
    own = unit.square().sum(1).cpu().double()
    return max(float(gram.square().sum() - own.square().sum()), 0) / max(len(unit) * (len(unit) - 1), 1)


def duplicate_fraction(decoder: Tensor) -> float:
    unit = normalize(decoder.float())
    found = 0
    judged = torch.from_numpy(spread(len(unit), _MOST_JUDGED)).to(unit.device)
    for latents in judged.split(256):
        cosines = (unit[latents] @ unit.T).scatter_(1, latents[:, None], -1)
        found += int((cosines.amax(1) > DUPLICATE).sum())
    return found / len(judged)
