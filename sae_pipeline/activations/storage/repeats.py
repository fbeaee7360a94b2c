"""Finding a row that makes up much of the data, such as the zeros of padding."""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SAMPLE_ROWS = 4096
_LEAST_SHARE = 0.1
_FEWEST_COPIES = 8


class Repeat(NamedTuple):
    copies: NDArray[np.bool_]
    """Which rows of the sample are that row."""
    is_zero: bool

    def describe(self) -> str:
        what = "zero, as padding is" if self.is_zero else "one and the same row, as padding or a blank input gives"
        return f"About {self.copies.mean():.0%} of the rows are {what}"


def find_repeat(sample: NDArray[np.floating[Any]]) -> Repeat | None:
    sample = sample + 0  # a product with a mask leaves negative zeros
    ((commonest, count),) = Counter(row.tobytes() for row in sample).most_common(1)
    if count < max(_LEAST_SHARE * len(sample), _FEWEST_COPIES):
        return None
    return Repeat((sample == np.frombuffer(commonest, sample.dtype)).all(1), not any(commonest))
