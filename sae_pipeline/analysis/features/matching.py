"""Which latents of two dictionaries are the same feature."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sae_pipeline.dictionary.directions import Directions

SAME_FEATURE = 0.7
"""The decoder cosine from which a feature counts as found again."""
STATUSES = ("kept", "moved", "split", "reborn", "born")
KEPT, MOVED, SPLIT, REBORN, BORN = range(5)


class Matches(NamedTuple):
    """For each latent of the newer dictionary."""

    status: NDArray[np.int64]
    previous: NDArray[np.int64]
    """The older latent that it is, or that it split from, or -1."""
    cosine: NDArray[np.float32]
    """To that latent, or else to the nearest."""

    @classmethod
    def of_first(cls, latents: int) -> "Matches":
        return cls(np.full(latents, BORN), np.full(latents, -1), np.full(latents, np.nan, np.float32))

    @property
    def heirs(self) -> NDArray[np.bool_]:
        """Those that are an older feature, and so take over its id."""
        return self.status <= MOVED


def nearest(own: Directions, other: Directions) -> tuple[Tensor, Tensor]:
    """The cosine to the nearest of the other's latents, and its number. Both are on the CPU."""
    cosines, numbers = own.nearest(other)
    return cosines[:, 0], numbers[:, 0]


def match(old: Directions, new: Directions) -> Matches:
    """Of two separate trainings. A latent is an older one if each is the other's nearest."""
    if old.width != new.width:
        return Matches.of_first(len(new))
    cosine, previous = (each.numpy() for each in nearest(new, old))
    back = nearest(old, new)[1].numpy()
    numbers = np.arange(len(new))
    is_near = cosine >= SAME_FEATURE
    status = np.select([~is_near, back[previous] != numbers, previous != numbers], [BORN, SPLIT, MOVED], KEPT)
    return Matches(status, np.where(is_near, previous, -1), cosine)


def match_continued(old: Directions, new: Directions, restarted: list[int]) -> Matches:
    """A latent is itself, unless it was started afresh or has turned away. Then its feature may live on elsewhere."""
    pairs = zip(old.blocks(), new.blocks(), strict=True)
    cosine = torch.cat([torch.linalg.vecdot(before, now).cpu() for (_, before), (_, now) in pairs]).numpy()
    is_kept = cosine >= SAME_FEATURE
    is_kept[restarted] = False
    status = np.where(is_kept, KEPT, REBORN)
    previous = np.where(is_kept, np.arange(len(new)), -1)
    turned = np.flatnonzero(~is_kept)
    if len(turned):
        among = match(old.only(torch.from_numpy(turned)), new.only(torch.from_numpy(turned)))
        found = among.status == MOVED
        heirs = turned[found]
        status[heirs] = MOVED
        previous[heirs] = turned[among.previous[found]]
        cosine[heirs] = among.cosine[found]
    return Matches(status, previous, cosine)
