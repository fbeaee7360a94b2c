"""Host memory for rows that is used again, since touching fresh pages costs as much as filling them."""

import weakref
from collections import defaultdict

import numpy as np

from sae_pipeline.activations.storage.rows import STORED_AS


class RowBuffers:
    def __init__(self) -> None:
        self._free: defaultdict[tuple[str, str], list[np.ndarray]] = defaultdict(list)

    def take(self, site: str, rows: int, width: int, dtype: str) -> np.ndarray:
        """With arbitrary contents. Its memory comes back when the last view of it is gone."""
        free = self._free[site, dtype]
        memory = free.pop() if free else None
        if memory is None or len(memory) < rows:
            memory = np.empty((rows + rows // 8, width), STORED_AS[dtype])  # NumPy asks for huge pages
        lent = np.asarray(memory[:rows].data)  # through a buffer, so that views of it keep it alive, and not its base
        weakref.finalize(lent, free.append, memory)
        return lent
