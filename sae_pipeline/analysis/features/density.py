"""How often each feature fires in the whole data.

Rows of one passage are alike, and the holdout may be a few files. So single rows are drawn from all over both splits.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from torch import Tensor

from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.analysis.evaluation.coding import encode_rows, spread
from sae_pipeline.analysis.evaluation.sources import Source
from sae_pipeline.dictionary.architectures.batchtopk import BatchTopK
from sae_pipeline.dictionary.architectures.topk import TopK
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.kernels.choice import screener_for

_ROWS_AT_ONCE = 4096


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
            for latents in _firing_latents(sae, rows, indexes):
                counts += latents.bincount(minlength=sae.latents).cpu().numpy()
        densities += source.share * counts / drawn
        all_drawn += drawn
    return densities, all_drawn


def _firing_latents(sae: Sae, rows: Activations, indexes: np.ndarray) -> Iterator[Tensor]:
    """One number for each firing. Screening may miss one that is at the very cut-off, which an estimate can bear."""
    is_plain = type(sae) in BUILT_IN.values() and not (
        sae.wiring.is_paired or sae.config.standardize or sae.rescales_rows
    )
    screener = screener_for(sae.encoder) if is_plain and sae.b_dec.is_cpu else None
    if screener is None or not isinstance(sae, TopK | BatchTopK):
        yield from (coded.pattern.latents for coded in encode_rows(sae, rows, indexes))
        return
    encoder = sae.encoder.data.contiguous()
    for part in np.split(indexes, range(_ROWS_AT_ONCE, len(indexes), _ROWS_AT_ONCE)):
        x = rows[part].float() - sae.b_dec.data
        if isinstance(sae, TopK):
            pattern, values = screener.top_k(x, encoder, sae.b_enc.data, sae.k)
        else:
            pattern, values = screener.positive(x, encoder, sae.b_enc.data - sae.threshold, None)
        yield pattern.latents[values > 0]
