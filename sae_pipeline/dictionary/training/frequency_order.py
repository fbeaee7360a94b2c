"""Latents in order of how often they fire, and nested dropout (Rippel et al., 2014) along that order.

A sparsity limit rewards absorption: a rare latent takes in the direction of a common feature that always comes with
it, which then stops firing there. Reconstructing some rows from only the commonest latents takes that reward away.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.split import Split

_MEMORY_STEPS = 50
_NUMBER_BITS = 31
_SHORTEST = 1 / 32
_LONGEST = 1 / 2
"""The prefixes that rows with dropout keep, as shares of the dictionary. They are spread evenly in the logarithm."""
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class FrequencyOrder:
    """Its tensors change in place, for CUDA graphs."""

    def __init__(self, split: Split, cuts: Tensor, device: str) -> None:
        """`cuts` are all the values that a rank is compared with."""
        self._split = split
        self._cuts = cuts.unique().to(device)
        self.rank = torch.arange(split.own.start, split.own.stop, device=device)
        """Of each latent, with 0 for the commonest. In a part, it is rounded down to the nearest of the cuts."""
        self._frequencies = torch.zeros(len(self.rank), device=device)

    def start_at(self, frequencies: Tensor, ranks: Ranks) -> None:
        """`frequencies` are those of the whole dictionary's first latents."""
        own = frequencies[self._split.own]
        self._frequencies[: len(own)] = own
        ranks.from_first(self._frequencies)

    def record(self, fired: Tensor) -> None:
        self._frequencies.lerp_(fired, 1 / _MEMORY_STEPS)

    def sort(self) -> None:
        if self._split.is_whole:
            self.rank.copy_(self.whole_ranks())
        else:
            self.rank.copy_(self._rounded_ranks())

    def whole_ranks(self) -> Tensor:
        """The exact ranks of all the dictionary's latents, as of now."""
        return self._split.gathered(self._frequencies).argsort(descending=True, stable=True).argsort()

    def _rounded_ranks(self) -> Tensor:
        """The parts find the latent at each cut by bisection, so they exchange only counts."""
        own = self._split.own
        # The bits of a float that is not negative order as it does. Of equal ones, the lower number comes first.
        keys = self._frequencies.view(torch.int32).long() << _NUMBER_BITS
        keys += (1 << _NUMBER_BITS) - 1 - torch.arange(own.start, own.stop, device=keys.device)
        rising = keys.sort().values
        last_keys = torch.zeros_like(self._cuts)
        for bit in reversed(range(31 + _NUMBER_BITS)):
            trials = last_keys | (1 << bit)
            reaching = self._split.ranks.sum(len(keys) - torch.searchsorted(rising, trials))
            last_keys = torch.where(reaching >= self._cuts, trials, last_keys)
        cuts_passed = torch.searchsorted(-last_keys, -keys)
        return pad(self._cuts, (1, 0))[cuts_passed]

    def state(self) -> dict[str, Tensor]:
        """Under the names that checkpoints hold. Each has an entry for every latent."""
        return {"places": self.rank, "frequencies": self._frequencies}


def kept_prefixes(rows: int, latents: int, share: float) -> Tensor:
    """[rows]: how many of the commonest latents may reconstruct each row of a step. Rows are random, so this is not."""
    counts = (torch.arange(rows + 1, dtype=torch.float64) * share).floor()
    prefixes = latents * _SHORTEST * (_LONGEST / _SHORTEST) ** (counts[1:] * _GOLDEN_RATIO % 1)
    return torch.where(counts.diff() > 0, prefixes.ceil(), latents).long()
