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
        """[ranks, ...]: everyone's, which must all have one shape."""
        if self.count == 1:
            return tensor[None]
        parts = [torch.empty_like(tensor) for _ in range(self.count)]
        distributed.all_gather(parts, tensor.contiguous())
        return torch.stack(parts)

    def from_first(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.count > 1:
            distributed.broadcast(tensor, 0)
        return tensor

    def send_to_first(self, tensor: Tensor) -> None:
        distributed.send(tensor.contiguous(), 0)

    def receive(self, into: Tensor, sender: int) -> None:
        distributed.recv(into, sender)

    def gather_objects(self, own: T) -> list[T]:
        everyone = [own] * self.count
        if self.count > 1:
            distributed.all_gather_object(everyone, own)
        return everyone

    def wait_for_all(self) -> None:
        self.sum(torch.zeros(1))

    def any_asks(self, asked: bool, step: int) -> bool:
        """For what all must do after the same step. Asking makes them wait, so it is done only now and then."""
        if self.count == 1:
            return asked
        return step % _STEPS_PER_ASKING == 0 and bool(self.sum(torch.tensor([int(asked)])))


ALONE = Ranks()
