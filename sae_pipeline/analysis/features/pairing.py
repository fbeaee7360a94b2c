"""The features of two dictionaries of one site, side by side."""

import numpy as np
import pyarrow
import torch

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import spread
from sae_pipeline.analysis.features.matching import SAME_FEATURE, nearest
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.directions import Directions

_CODES_AT_ONCE = 1 << 22


@torch.no_grad()
def pair_features(first: Sae, second: Sae, rows: Activations, most_rows: int) -> tuple[pyarrow.Table, pyarrow.Table]:
    """For each: every latent's nearest in the other by decoder cosine, and how their codes correlate on the rows."""
    saes = (first, second)
    indexes = spread(len(rows), most_rows)
    directions = [Directions(sae.W_dec.data) for sae in saes]
    cosines, others = zip(nearest(*directions), nearest(*directions[::-1]), strict=True)
    sums = [torch.zeros((4, sae.latents), dtype=torch.float64) for sae in saes]
    size = max(_CODES_AT_ONCE // max(first.latents, second.latents), 64)
    for start in range(0, len(indexes), size):
        x = first.wiring.shaped(rows[indexes[start : start + size]][:, first.wiring.inputs])
        codes = [sae.encode(x) for sae in saes]
        for side, own in enumerate(codes):
            terms = (own != 0, own, own.square(), own * codes[1 - side][:, others[side]])
            sums[side] += torch.stack([each.sum(0) for each in terms]).cpu() / len(indexes)
    numbers = [each.cpu().numpy() for each in others]

    def table(side: int) -> pyarrow.Table:
        density, mean, square, product = sums[side].numpy()
        other = numbers[side]
        their_density, their_mean, their_square, _ = sums[1 - side].numpy()[:, other]
        variances = (square - mean**2) * (their_square - their_mean**2)
        cosine = cosines[side].cpu().numpy()
        correlation = (product - mean * their_mean) / np.sqrt(variances.clip(1e-300))
        own = np.arange(len(other))
        return pyarrow.table(
            {
                "feature": own,
                "density": density,
                "nearest": other,
                "nearest_density": their_density,
                "cosine": cosine,
                "correlation": pyarrow.array(correlation, mask=variances <= 0),
                "matched": (cosine >= SAME_FEATURE) & (numbers[1 - side][other] == own),
            }
        )

    return table(0), table(1)
