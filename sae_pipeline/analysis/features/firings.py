"""Where each latent fires. One pass over the rows spills codes to disk by latent, so memory holds one bucket."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sae_pipeline.activations.storage.outliers import FIRING
from sae_pipeline.analysis.evaluation.coding import Coded, encode_rows
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.analysis.features.corpus import Corpus, Part
from sae_pipeline.analysis.features.density import even_sample, splits_of
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.large_matrices import row_blocks
from sae_pipeline.dictionary.latent_axes import only_latents
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.engine.progress import Progress
from sae_pipeline.engine.runtime import Runtime

BUCKET = 256
RARE = 32
"""A latent that fires on fewer of the main rows also searches the further ones."""
_FEWEST_SAMPLED = 16
_ENTRY = np.dtype([("latent", "<i4"), ("row", "<i8"), ("value", "<f4")])
_SPILL_ENTRIES = 1 << 20


class Firings:
    def __init__(self, sae: Sae, corpus: Corpus, scratch: Path, runtime: Runtime) -> None:
        self._scratch = scratch
        self._latents = sae.latents
        self._runtime = runtime
        self.counts = np.zeros(sae.latents, np.int64)
        self.searched = np.full(sae.latents, corpus.main_rows)
        """The rows that each count is of."""
        self.is_active = np.arange(len(corpus.context_of)) < corpus.main_rows
        """By row: whether it may be an example."""
        numbers = np.arange(sae.latents)
        self._spill(sae, numbers, corpus.main, 0, "Finding examples")
        main_counts = self.counts.copy()
        if corpus.further and len(rare := numbers[self.counts < RARE]):
            task = f"Finding examples of {len(rare):,} rare features"
            self.searched[rare] = len(corpus.context_of)
            has_thresholds = type(sae) in BUILT_IN.values() and sae.firing_margin(sae.b_enc) is not None
            if has_thresholds and not sae.wiring.is_cross_layer and not sae.is_hosted:
                # Each latent has a threshold of its own, and so fires whatever the others do.
                self._spill(only_latents(sae, torch.from_numpy(rare)), rare, corpus.further, corpus.main_rows, task)
            else:
                self._spill(sae, np.where(self.counts < RARE, numbers, -1), corpus.further, corpus.main_rows, task)
        self.densities = self._densities(sae, corpus, self.counts - main_counts)
        """By latent: the share of all the data's rows that it fires on. It is zero for a dead latent alone."""

    def _densities(self, sae: Sae, corpus: Corpus, further_counts: np.ndarray) -> np.ndarray:
        """The main rows are mostly the holdout, so they tell a density only if they are all that there is."""
        stored_rows = sum(len(rows) for source in corpus.sources.values() for rows in splits_of(source))
        is_exact = (self.searched == stored_rows) & (len(corpus.sources) == 1)
        if is_exact.all():
            return np.asarray(self.counts / stored_rows)
        sampled = np.zeros(sae.latents)
        progress = Progress(self._runtime.log, "Measuring densities", corpus.main_rows, "rows")
        for source in corpus.sources.values():
            counts = np.zeros(sae.latents)
            drawn = 0
            for rows, indexes in even_sample(source, round(corpus.main_rows * source.share)):
                drawn += len(indexes)
                for coded in encode_rows(sae, rows, indexes):
                    latents = coded.pattern.latents.cpu().numpy()
                    counted = latents[~_is_minor_firing_on_outlier(sae, coded, source)]
                    counts += np.bincount(counted, minlength=sae.latents)
                    progress.advance(len(coded.x))
            sampled += source.share * counts / drawn
        # Where the sample has too few firings to tell, the further rows are added to it.
        sampled_counts = sampled * corpus.main_rows
        with_further = (sampled_counts + further_counts) / self.searched
        is_too_few = (sampled_counts < _FEWEST_SAMPLED) & (self.searched > corpus.main_rows)
        estimated = np.where(is_too_few, with_further, sampled)
        known_at_least = self.counts / stored_rows
        # A feature that the search never met has no examples, and so counts as dead.
        was_missed = (estimated == 0) | (self.counts == 0)
        return np.where(is_exact | was_missed, known_at_least, estimated)

    def _spill(self, sae: Sae, numbers: np.ndarray, parts: list[Part], first_row: int, task: str) -> None:
        """`numbers` has what to file each of the SAE's latents under, or -1."""
        progress = Progress(self._runtime.log, task, sum(len(part.indexes) for part in parts), "rows")
        waiting = []
        for part in parts:
            for coded in encode_rows(sae, part.rows, part.indexes):
                columns = (coded.pattern.latents, coded.pattern.rows + first_row + coded.start, coded.values.abs())
                entries = np.rec.fromarrays([column.cpu().numpy() for column in columns], dtype=_ENTRY)
                entries["latent"] = numbers[entries["latent"]]
                waiting.append(
                    entries[(entries["latent"] >= 0) & ~_is_minor_firing_on_outlier(sae, coded, part.judged_as)]
                )
                if sum(map(len, waiting)) >= _SPILL_ENTRIES:
                    self._append(waiting)
                progress.advance(len(coded.x))
            first_row += len(part.indexes)
        self._append(waiting)

    def _append(self, waiting: list[Any]) -> None:
        entries = np.concatenate([np.empty(0, _ENTRY), *waiting])
        waiting.clear()
        self.counts += np.bincount(entries["latent"], minlength=self._latents)
        self.is_active[entries["row"]] = True
        entries = entries[np.argsort(entries["latent"] // BUCKET, kind="stable")]
        buckets, starts = np.unique(entries["latent"] // BUCKET, return_index=True)
        for bucket, own in zip(buckets, np.split(entries, starts[1:]), strict=False):
            with (self._scratch / str(bucket)).open("ab") as file:
                file.write(own.tobytes())

    def buckets(self) -> Iterator[list[tuple[int, np.ndarray, np.ndarray]]]:
        """Each latent's number, its rows in order, and its values."""
        for first in range(0, self._latents, BUCKET):
            path = self._scratch / str(first // BUCKET)
            numbers = range(first, min(first + BUCKET, self._latents))
            entries = np.fromfile(path, _ENTRY) if path.exists() else np.empty(0, _ENTRY)
            order = np.argsort(entries["latent"], kind="stable")
            cuts = self.counts[numbers].cumsum()[:-1]
            rows, values = (np.split(entries[column][order], cuts) for column in ("row", "value"))
            yield list(zip(numbers, rows, values, strict=True))


def _is_minor_firing_on_outlier(sae: Sae, coded: Coded, source: Source) -> np.ndarray:
    """The codes on outlier rows that explain little of them. One such row would be most features' strongest example."""
    targets = source.judged(coded.targets)
    usual = source.usual
    floors = FIRING * usual.distances(targets) * usual.outliers(targets)
    if sae.config.standardize or sae.rescales_rows or not floors.any():
        return np.zeros(len(coded.values), bool)
    latents, places = coded.pattern.latents.unique(return_inverse=True)
    if not len(latents):
        return np.zeros(0, bool)
    norms = torch.cat(
        [source.judged(rows).norm(dim=1) for _, rows in row_blocks(sae.W_dec.data, places.device, latents)]
    )
    sizes = coded.values.abs() * norms[places]
    return np.asarray((sizes < floors[coded.pattern.rows]).cpu())
