"""Fixed blocks of running text, for next-token training."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from sae_pipeline.datasets.details import TokenFormat
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.datasets.readings import OCCURRENCES
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.errors import ConfigError


class TextBlocks(torch.utils.data.Dataset[torch.Tensor]):
    """A split's passages in file order, with one BOS per document, cut into blocks. The last few tokens are left."""

    def __init__(self, artifact: Artifact, split: str, context: int | None) -> None:
        self._all = DatasetUnits(artifact)
        if not self._all.modality.is_running_text:
            raise ConfigError(f"{artifact.manifest.key} holds {self._all.kind}. A text loader needs a text dataset.")
        windows = TokenFormat.of(artifact)
        table = self._all.table
        self.size = int(context or windows.context) + 1
        self._prefix = len(windows.prefix)
        self._suffix = len(windows.suffix)
        self._bos = np.array((windows.prefix or windows.suffix)[:1], np.int32)

        occurrences = np.load(artifact.checked(OCCURRENCES))
        document = np.cumsum(occurrences["starts_document"])
        first = np.sort(np.unique(occurrences["id"], return_index=True)[1])
        numbers = units.find(table["id"], occurrences["id"][first])
        own = table["split"][numbers] == units.split_number(split)
        self._units = numbers[own]
        self._opens = np.diff(document[first][own], prepend=-1) != 0
        self._starts = units.starts(self._token_counts(self._units) + self._opens * len(self._bos))

    def _token_counts(self, numbers: np.ndarray) -> np.ndarray:
        table = self._all.table[numbers]
        counts: np.ndarray = self._all.sizes[numbers]
        counts -= table["count"] * (self._prefix + self._suffix)
        return counts

    def __len__(self) -> int:
        return int(self._starts[-1]) // self.size

    def __getitem__(self, index: int) -> torch.Tensor:
        if not 0 <= index < len(self):
            raise IndexError(f"Block {index} is out of range for a split of {len(self)}.")
        start = index * self.size
        first, last = np.searchsorted(self._starts, [start, start + self.size - 1], "right") - 1
        parts = []
        for place in range(first, last + 1):
            parts += [self._bos] * int(self._opens[place])
            parts += [
                window[self._prefix : len(window) - self._suffix] for window in self._all.items(self._units[place])
            ]
        return torch.from_numpy(np.concatenate(parts)[start - self._starts[first] :][: self.size].astype(np.int64))


class TextLoader:
    """Batches of int64 [batch, context + 1]. The order does not depend on `workers`.

    A pass goes on from where the last one stopped, to the end of that epoch.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str = "train",
        *,
        batch_size: int = 32,
        context: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        workers: int = 0,
        drop_last: bool = False,
    ) -> None:
        if batch_size < 1 or (context is not None and context < 1):
            raise ConfigError("`batch_size` and `context` must be at least 1.")
        artifact = Artifact(path)
        self.dataset = TextBlocks(artifact, split, context)
        self.batch_size = int(batch_size)
        self._shuffle = bool(shuffle)
        self._seed = int(seed)
        self._workers = workers
        self._drop_last = drop_last
        self._identity = [
            artifact.manifest.fingerprint,
            split,
            self.dataset.size,
            self.batch_size,
            self._shuffle,
            self._seed,
        ]
        self._epoch = self._batch = 0
        if not len(self):
            raise ConfigError(
                f"The {split} split of {path} holds {len(self.dataset)} blocks of {self.dataset.size} tokens, which "
                "gives no batch. Lower `context` or `batch_size`, or add text."
            )

    def __len__(self) -> int:
        batches = len(self.dataset) / self.batch_size
        if self._drop_last:
            return math.floor(batches)
        return math.ceil(batches)

    def __iter__(self) -> Iterator[torch.Tensor]:
        order = np.arange(len(self.dataset))
        if self._shuffle:
            np.random.default_rng([self._seed, self._epoch]).shuffle(order)
        batches = (order[n * self.batch_size :][: self.batch_size].tolist() for n in range(self._batch, len(self)))
        # Without a generator of its own, each pass would draw from the global one, and a resumed run would differ.
        for batch in torch.utils.data.DataLoader(
            self.dataset, batch_sampler=batches, num_workers=self._workers, generator=torch.Generator()
        ):
            self._epoch, self._batch = divmod(self._epoch * len(self) + self._batch + 1, len(self))
            yield batch

    def state_dict(self) -> dict[str, Any]:
        return {"format": 1, "identity": self._identity, "epoch": self._epoch, "batch": self._batch}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if list(state["identity"]) != self._identity:
            raise ConfigError("This state was saved with other data or loader settings. Restore them, or start anew.")
        self._epoch = state["epoch"]
        self._batch = state["batch"]
