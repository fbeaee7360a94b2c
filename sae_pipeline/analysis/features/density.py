"""How often each feature fires in the whole data.

Rows of one passage are alike, and the holdout may be a few files. So single rows are drawn from all over both splits.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import encode_rows, spread
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.dictionary.base import Sae


def splits_of(source: Source) -> list[Activations]:
    if source.held_out is source.train:
        return [source.train]
    return [source.held_out, source.train]


def even_sample(source: Source, most_rows: int) -> Iterator[tuple[Activations, np.ndarray]]:
    """Each split with the indexes that are drawn from it, in proportion to its size."""
    splits = splits_of(source)
    total = sum(map(len, splits))
    for rows in splits:
        yield rows, spread(len(rows), max(round(most_rows * len(rows) / total), 1))


def sampled_densities(sae: Sae, sources: Mapping[str, Source], most_rows: int) -> tuple[np.ndarray, int]:
    """The share of the mixture's rows that each latent fires on, and the number of rows that were drawn."""
    densities = np.zeros(sae.latents)
    all_drawn = 0
    for source in sources.values():
        counts = np.zeros(sae.latents)
        drawn = 0
        for rows, indexes in even_sample(source, most_rows):
            drawn += len(indexes)
            for coded in encode_rows(sae, rows, indexes):
                counts += coded.pattern.latents.bincount(minlength=sae.latents).cpu().numpy()
        densities += source.share * counts / drawn
        all_drawn += drawn
    return densities, all_drawn
