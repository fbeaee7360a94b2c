"""Batches that take a fixed number of rows from each of several sources."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Part = TypeVar("Part")


@dataclass(frozen=True)
class Quotas:
    rows: Mapping[str, int]
    """Per batch, in the order in which a batch holds them."""

    @property
    def batch_size(self) -> int:
        return sum(self.rows.values())

    @property
    def shares(self) -> dict[str, float]:
        return {name: quota / self.batch_size for name, quota in self.rows.items()}

    def batches_per_epoch(self, sizes: Mapping[str, int]) -> float:
        """The source that lasts longest sets it, and the others start again."""
        return max(sizes[name] / quota for name, quota in self.rows.items())

    def take(self, from_source: Callable[[str, int], Part]) -> dict[str, Part]:
        """One batch's parts, from a function of a source's name and its quota."""
        return {name: from_source(name, quota) for name, quota in self.rows.items()}

    def per_row(self, per_source: list[int] | list[bool]) -> Tensor:
        return torch.tensor(per_source).repeat_interleave(torch.tensor(list(self.rows.values())))
