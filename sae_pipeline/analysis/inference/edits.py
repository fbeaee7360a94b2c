"""A change to some codes at some positions."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.errors import ConfigError

Features = int | Iterable[int]
Amount = float | Sequence[float] | Tensor
"""One for all the features, or one for each."""
Positions = int | Iterable[int] | slice | None


class Places(NamedTuple):
    """Of one pass, each [items, positions]."""

    position: Tensor
    real: Tensor
    """No padding."""
    allowed: Tensor
    """By the token policy."""


class Edit(NamedTuple):
    features: list[int]
    change: Callable[[Tensor], Tensor] | None
    """None drops the error term."""
    positions: list[int] | slice | None

    def mask(self, places: Places) -> Tensor:
        """A position that is named counts whatever the policy. Negative ones count from each item's end."""
        if self.positions is None:
            return places.allowed
        length = (places.position * places.real).amax(1, keepdim=True) + 1
        if isinstance(self.positions, slice):
            chosen = torch.zeros_like(places.real)
            for at, count in enumerate(length.flatten().tolist()):
                chosen[at] = torch.isin(
                    places.position[at], torch.tensor(range(count)[self.positions], dtype=torch.int64)
                )
            return chosen & places.allowed & places.real
        named = torch.tensor(self.positions)
        return (torch.isin(places.position, named) | torch.isin(places.position - length, named)) & places.real


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    values = list(values) if isinstance(values, Iterable) else [values]
    return list(np.ravel(np.array([getattr(each, "number", each) for each in values])).tolist())


def as_numbers(features: Features, latents: int) -> list[int]:
    """A `Feature` stands for its number."""
    numbers = _listed(features)
    if not all(type(number) is int and 0 <= number < latents for number in numbers):
        raise ConfigError(f"Features are numbered from 0 to {latents - 1}, and {numbers} is not in that.")
    return numbers


def as_positions(positions: Positions) -> list[int] | slice | None:
    if positions is None or isinstance(positions, slice):
        return positions
    listed = _listed(positions)
    if not listed or not all(type(each) is int for each in listed):
        raise ConfigError(f"`positions` takes whole numbers or a slice, such as [-1] or slice(3, None), not {listed}.")
    return listed
