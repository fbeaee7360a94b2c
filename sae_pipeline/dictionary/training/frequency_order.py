"""Latents in order of how often they fire, and nested dropout (Rippel et al., 2014) along that order.

A sparsity limit rewards absorption: a rare latent takes in the direction of a common feature that always comes with
it, which then stops firing there. Reconstructing some rows from only the commonest latents takes that reward away.
"""

import torch
from torch import Tensor

from sae_pipeline.dictionary.ranks import Ranks

_MEMORY_STEPS = 50
_SHORTEST = 1 / 32
_LONGEST = 1 / 2
"""The prefixes that rows with dropout keep, as shares of the dictionary. They are spread evenly in the logarithm."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class FrequencyOrder:
    """Its tensors change in place, for CUDA graphs."""

    def __init__(self, latents: int, device: str) -> None:
        self.rank = torch.arange(latents, device=device)
        """Of each latent, with 0 for the commonest."""
        self._frequencies = torch.zeros(latents, device=device)

    def start_at(self, frequencies: Tensor, ranks: Ranks) -> None:
        self._frequencies[: len(frequencies)] = frequencies
        ranks.from_first(self._frequencies)

    def record(self, fired: Tensor) -> None:
        self._frequencies.lerp_(fired, 1 / _MEMORY_STEPS)

    def sort(self) -> None:
        self.rank.copy_(self._frequencies.argsort(descending=True, stable=True).argsort())

    def state(self) -> dict[str, Tensor]:
        """Under the names that checkpoints hold."""
        return {"places": self.rank, "frequencies": self._frequencies}


def kept_prefixes(rows: int, latents: int, share: float) -> Tensor:
    """[rows]: how many of the commonest latents may reconstruct each row of a step. Rows are random, so this is not."""
    counts = (torch.arange(rows + 1, dtype=torch.float64) * share).floor()
    prefixes = latents * _SHORTEST * (_LONGEST / _SHORTEST) ** (counts[1:] * _GOLDEN_RATIO % 1)
    return torch.where(counts.diff() > 0, prefixes.ceil(), latents).long()
