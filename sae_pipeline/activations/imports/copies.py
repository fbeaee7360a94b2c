"""Finding an array's items that are copies of earlier ones, which must not cross the split."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

_MOST_COPIES = 64
_MOST_COPIED_SHARE = 0.001
"""An item that is commoner than both of these limits, such as padding or a start token's row, belongs on both sides."""


def item_hashes(items: NDArray[Any]) -> Iterator[int]:
    """Along the first axis."""
    rows: Iterable[Any] = np.ascontiguousarray(items).reshape(len(items), -1)
    return map(xxhash.xxh3_64_intdigest, rows)


def originals(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    """For each item, the first that is equal to it. A common item is its own original."""
    _, firsts, inverse, counts = np.unique(hashes, return_index=True, return_inverse=True, return_counts=True)
    is_common = counts > max(_MOST_COPIES, _MOST_COPIED_SHARE * len(hashes))
    return np.where(is_common[inverse], np.arange(len(hashes)), firsts[inverse])
