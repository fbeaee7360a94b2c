"""The record of a site's training rows where they are not stored: which items give them, in which rounds."""

import functools
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.engine.store.manifest import check_format

FORMAT = 1
_GOLDEN = (math.sqrt(5) - 1) / 2


@dataclass(frozen=True)
class Stream:
    units: str
    """The digest of the training units that it draws on."""
    needed: int | None
    """The tokens that those were chosen to hold, under `max_rows`."""
    items: int
    """In an epoch."""
    round_items: int
    rows: int
    """In an epoch. For tokens it is an estimate, from the first few thousand items."""
    model_bytes: int

    @classmethod
    def read(cls, record: dict[str, Any] | None, where: Path) -> Self | None:
        if record is None:
            return None
        check_format(record["format"], FORMAT, where)
        return cls(**{key: value for key, value in record.items() if key != "format"})

    def record(self) -> dict[str, Any]:
        return {"format": FORMAT, **asdict(self)}

    def span(self, visit: int) -> tuple[int, int]:
        """The places in the order of items that a round covers. Visits go on counting through the epochs."""
        start = visit % math.ceil(self.items / self.round_items) * self.round_items
        return start, min(start + self.round_items, self.items)


def item_order(total: int, seed: int, start: int, stop: int) -> NDArray[np.int64]:
    """Part of a permutation of `total` items, which takes no memory.

    Its stride is near the golden share of the total, so any stretch of it is spread evenly over all documents.
    """
    first = int(np.random.default_rng(seed).integers(total))
    stride = _stride(total)
    return np.array([(first + stride * place) % total for place in range(start, stop)], np.int64)


@functools.cache
def _stride(total: int) -> int:
    golden = round(total * _GOLDEN)
    near = (step for step in range(max(golden - 200, 1), golden + 200) if math.gcd(step, total) == 1)
    return min(near, key=lambda step: _largest_quotient(total, step))


def _largest_quotient(total: int, step: int) -> int:
    """In Euclid's algorithm. A large one means that the stride is close to a simple fraction, and its steps bunch."""
    if not step:
        return 0
    return max(total // step, _largest_quotient(step, total % step))
