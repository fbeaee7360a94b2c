"""Mixing new rows with old ones, for an SAE that continues."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.store import units

_MOST_RAISED = 0.45
"""The share of new rows starts at up to twice its mean."""


class Blend(NamedTuple):
    """New rows are plentiful at first, and fall to their share of the data, so that the result fits all of it."""

    natural: float = 0.0
    """Their share of the data."""
    mean: float = 0.0
    """Their share of the run."""
    length: int = 0
    """Of the run, in rows or items."""
    update: int = 0
    """Its number, from 1. Each update replays other old rows."""

    @classmethod
    def of(cls, natural: float, part_of_a_run: float, length: int, update: int) -> "Blend":
        """A new row is seen about as often as a whole training would see it."""
        return cls(natural, max(min(natural / part_of_a_run, _MOST_RAISED), natural), length, update)

    def new_before(self, place: int) -> int:
        done = min(place / self.length, 1)
        return math.floor(self.natural * place + (self.mean - self.natural) * self.length * done * (2 - done))


def are_new(ids: units.Ids, seen: Path | None, natural: float) -> NDArray[np.bool_]:
    """`seen` lists the units of the training before. Without it, all are new or none is."""
    if seen:
        return units.find(np.load(seen), ids) < 0
    return np.full(len(ids), natural == 1)
