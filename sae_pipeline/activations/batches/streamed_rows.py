"""One SAE's way through the rounds of one streamed source."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.activations.batches.blend import Blend
from sae_pipeline.activations.storage.stream import Stream


class _Held(NamedTuple):
    sites: Sequence[Tensor]
    """Several, if they are paired."""
    order: Tensor
    """Of the rows that are still to be taken."""


class StreamedRows:
    """Rounds are shared with other SAEs and never changed. Each SAE takes a round's rows in an order of its own."""

    def __init__(self, stream: Stream, seed: list[int]) -> None:
        self.stream = stream
        self._seed = seed
        self.position = torch.zeros(2, dtype=torch.int64)
        """The visit that the next row belongs to, and how many of its rows are taken: all that a checkpoint needs."""
        self._held: deque[_Held] = deque()
        self.blend = Blend()

    def blend_in(self, blend: Blend) -> None:
        """The stream is cut to the run's length, with a little to spare, so that no item is computed in vain."""
        items = math.ceil(1.02 * blend.length * self.stream.items / self.stream.rows) + 1
        self.stream = replace(self.stream, items=items)
        self.blend = blend._replace(length=items)

    @property
    def held(self) -> int:
        return sum(len(part.order) for part in self._held)

    @property
    def next_visit(self) -> int:
        return int(self.position[0]) + len(self._held)

    def receive(self, *sites: Tensor) -> None:
        """The rows of `next_visit`, at each of the paired sites."""
        (count,) = {len(rows) for rows in sites}
        order = np.random.default_rng([*self._seed, self.next_visit]).permutation(count)
        taken = 0 if self._held else int(self.position[1])
        self._held.append(_Held(sites, torch.from_numpy(order[taken:]).to(sites[0].device)))

    def take(self, count: int) -> Tensor:
        parts = []
        while count:
            sites, order = self._held[0]
            first, *partners = (rows.index_select(0, order[:count]) for rows in sites)
            parts.append(torch.cat([first, *partners], 1) if partners else first)
            self._held[0] = _Held(sites, order[count:])
            count = count - len(parts[-1])
            self.position[1] += len(parts[-1])
            if not len(self._held[0].order):
                self._held.popleft()
                self.position.copy_(torch.tensor([int(self.position[0]) + 1, 0]))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def let_go(self) -> None:
        """Copies the few rows that are left, so that their round can be freed before the next is computed."""
        for at, (sites, order) in enumerate(list(self._held)):
            if len(order) < len(sites[0]):
                left = [rows.index_select(0, order) for rows in sites]
                self._held[at] = _Held(left, torch.arange(len(order), device=order.device))
