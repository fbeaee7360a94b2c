"""Metrics of the decoder alone."""

from typing import Any

import torch

from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.dictionary.directions import Directions

DUPLICATE = 0.9
"""The decoder cosine above which two latents are near-duplicates."""
_MOST_JUDGED = 8192
"""Each is compared with the whole dictionary, so judging all would take time in the square of its size."""
_WIDEST_GRAM = 16384


def decoder_overlap(directions: Directions) -> float:
    """The mean squared cosine between distinct rows, through the [d, d] Gram matrix, which has the same norm.

    A cross-layer transcoder's rows can be too wide for that. Its mean is then of a sample of the latents.
    """
    if directions.width > _WIDEST_GRAM:
        return _sampled_overlap(directions)
    gram: Any = 0
    with_itself = 0.0
    for _, unit in directions.blocks():
        gram += (unit.T @ unit).cpu().double()
        with_itself += float(unit.square().sum(1).cpu().double().square().sum())
    return max(float(gram.square().sum()) - with_itself, 0) / max(len(directions) * (len(directions) - 1), 1)


def _sampled_overlap(directions: Directions) -> float:
    judged = torch.from_numpy(spread(len(directions), _MOST_JUDGED))
    total = 0.0
    for _, some in directions.blocks(judged):
        total -= float(some.square().sum(1).square().sum())
        total += sum(float((some @ unit.T).square().sum()) for _, unit in directions.blocks())
    return max(total, 0) / max(len(judged) * (len(directions) - 1), 1)


def duplicate_fraction(directions: Directions) -> float:
    if len(directions) < 2:
        return 0.0
    judged = torch.from_numpy(spread(len(directions), _MOST_JUDGED))
    beside_itself = directions.nearest(directions, 2, judged)[0][:, 1]
    return int((beside_itself > DUPLICATE).sum()) / len(judged)
