"""The processes, one per device, that train together."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, distributed

T = TypeVar("T")
_STEPS_PER_ASKING = 4


@dataclass(frozen=True)
class Ranks:
    number: int = 0
    count: int = 1

    def share(self, rows: int) -> slice:
        """This rank's part of a batch."""
        return slice(self.number * rows // self.count, (self.number + 1) * rows // self.count)

    def strided(self, rows: int, stride: int) -> slice:
        """Within this rank's part, every so-manyth row of the whole batch."""
        return slice(-self.share(rows).start % stride, None, stride)

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            parts = [torch.empty_like(tensor) for _ in range(self.count)]
        else:
            parts = [tensor]
        if self.count > 1:
            distributed.all_gather(parts, tensor)
        return torch.stack(parts)

    def from_first(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def gather_objects(self, own: T) -> list[T]:
        everyone = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def agree_to_stop(self, asked: bool, step: int, device: str) -> bool:
        """All must stop after the same step. Asking waits for the device, so several do it only now and then."""
        if self.count == 1:
            return asked
        return step % _STEPS_PER_ASKING == 0 and bool(self.sum(torch.tensor([int(asked)], device=device)))
