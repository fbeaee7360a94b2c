"""Which latents are active in which rows, and the data that back ends exchange."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

PADDING = -1e4
"""The pre-activation of entries that only fill a fixed capacity. No architecture fires on it."""


@dataclass
class Pattern:
    """Entries sorted by row. Row i owns entries offsets[i] to offsets[i + 1]. All tensors are int64."""

    offsets: Tensor
    rows: Tensor
    latents: Tensor
    size: int
    """The number of latents in the dictionary."""
    by_latent: tuple[Tensor, Tensor] | None = field(default=None, repr=False)
    """Filled in on first use: where each latent's entries start, and the entries in that order."""

    found: Tensor | None = None
    """How many entries there were, where a fixed capacity has padded or cut them."""

    @property
    def height(self) -> int:
        return len(self.offsets) - 1

    @classmethod
    def of_grid(cls, latents: Tensor, size: int) -> Self:
        """From [rows, k]."""
        height, k = latents.shape
        steps = torch.arange(height + 1, device=latents.device)
        return cls(steps * k, steps[:-1, None].expand(height, k).flatten(), latents.flatten(), size)

    @classmethod
    def of_entries(cls, rows: Tensor, latents: Tensor, height: int, size: int) -> Self:
        return cls(torch.searchsorted(rows, torch.arange(height + 1, device=rows.device)), rows, latents, size)

    def only(self, entries: Tensor) -> "Pattern":
        return Pattern.of_entries(self.rows[entries], self.latents[entries], self.height, self.size)

    def stacked(self, below: "Pattern") -> "Pattern":
        offsets = torch.cat([self.offsets[:-1], below.offsets + len(self.rows)])
        rows = torch.cat([self.rows, below.rows + self.height])
        latents = torch.cat([self.latents, below.latents])
        return Pattern(offsets, rows, latents, self.size)


class Outer(NamedTuple):
    """A weight gradient that has not been formed: row j is the sum, over j's entries, of value · matrix[row]."""

    pattern: Pattern
    values: Tensor
    matrix: Tensor


class Gradient(NamedTuple):
    """The sum of whichever parts are there."""

    outer: Outer | None = None
    dense: Tensor | None = None
    dense_rows: Tensor | None = None
    """The distinct rows that `dense` belongs to; all rows when None."""


class AdamState(NamedTuple):
    weight: Tensor
    mean: Tensor
    square: Tensor
    low: Tensor | None
    """The weight in bfloat16, to keep up to date."""
    unit_rows: bool
    """Keep rows at unit norm, and drop the part of the gradient that would change the norm."""


class AdamStep(NamedTuple):
    """weight -= rate · mean / (sqrt(square) + epsilon), with both bias corrections already in rate and epsilon.

    Back ends get it as a float32 tensor on their device.
    """

    rate: float
    beta1: float
    beta2: float
    epsilon: float
