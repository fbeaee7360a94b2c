"""Rows held in memory, so that they can leave in another order than they came."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Slots = NDArray[np.int64]


class ShuffleBuffer:
    def __init__(self, capacity: int, width: int, dtype: torch.dtype, device: str | torch.device = "cpu") -> None:
        self.rows = torch.empty((capacity, width), dtype=dtype, device=device)
        self._free = np.arange(capacity)

    @property
    def is_full(self) -> bool:
        return not len(self._free)

    def add(self, rows: Tensor) -> Tensor:
        """Fills the free slots, and returns the rows that found none."""
        slots = self._free[: len(rows)]
        self._free = self._free[len(rows) :]
        self.rows[torch.from_numpy(slots)] = rows[: len(slots)]
        return rows[len(slots) :]

    def replace_all(self, count: int) -> Tensor:
        """Drops what it holds, and returns the memory for the caller to write that many rows into."""
        self._free = np.arange(count, len(self.rows))
        return self.rows[:count]

    def draw(self, count: int, random: np.random.Generator) -> Tensor:
        """Takes random rows out of a full buffer. The next rows fill just those slots."""
        self._free = random.choice(len(self.rows), count, replace=False)
        return self.read(self._free)

    def shuffled_slots(self, random: np.random.Generator) -> Slots:
        """All that hold a row."""
        return random.permutation(np.delete(np.arange(len(self.rows)), self._free))

    def read(self, slots: Slots, out: Tensor | None = None) -> Tensor:
        return torch.index_select(self.rows, 0, torch.from_numpy(slots).to(self.rows.device), out=out)
