"""Which of a crosscoder's features belong to one source: relative norms, checked by latent scaling.

Latent scaling is from Minder et al. (2025). A latent's decoder may vanish in a source that does have the feature,
because other latents stand in for it there, or because it is left in the error. Both show along its own direction.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow
import torch
from torch import Tensor

from sae_pipeline.analysis.evaluation.coding import Coded
from sae_pipeline.dictionary.base import Sae, evened
from sae_pipeline.dictionary.large_matrices import row_blocks
from sae_pipeline.dictionary.placement import used_rows
from sae_pipeline.kernels.portable import Portable

ONLY = 0.9
"""A latent belongs to one source if that source has more than this share of its decoder's norm."""
SHARED = 0.6
"""A latent is shared if each source has at least 1 - SHARED of its decoder's norm."""
MOST_IN_RECONSTRUCTION = 0.5
MOST_IN_ERROR = 0.2
FEWEST_FIRINGS = 10
"""With fewer, the ratios are noise."""


def relative_norms(norms: Tensor) -> Tensor:
    """From [latents, sources]: each against the largest of the others. 1 is only there, and 0.5 is as large."""
    first, second = norms.topk(2).values.T[..., None]
    other = torch.where(norms == first, second, first)
    return (norms - other).div(2 * first.clamp(min=1e-30)).add(0.5)


@torch.no_grad()
def diff_columns(sae: Sae, names: list[str], mean: Tensor, batches: Iterable[Coded]) -> dict[str, Any]:
    """Of `features.parquet`. `mean` is that of the paired rows."""
    device = sae.b_dec.device
    mean = mean.to(device)
    latents = torch.arange(sae.latents)

    def strongest_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Decoder rows by source, and each at its strongest source."""
        by_source = sae.wiring.shaped(evened(sae, rows))
        return by_source, by_source[torch.arange(len(rows), device=device), by_source.norm(dim=2).argmax(1)]

    norms = []
    overlaps = []
    for _, rows in row_blocks(sae.W_dec.data, device):
        decoder, direction = strongest_rows(rows)
        norms.append(decoder.norm(dim=2).cpu())
        overlaps.append(torch.einsum("ld,lsd->ls", direction, decoder).cpu())
    relative = relative_norms(torch.cat(norms))
    strongest = relative.argmax(1)
    sums = Portable()
    sums = Portable()
    # [latents, sources]: Σ code · ⟨direction, t⟩ over the rows, for reconstructions and errors as t.
    along = torch.zeros((2, sae.latents, len(names)), dtype=torch.float64)
    squares, firings = torch.zeros((2, sae.latents), dtype=torch.float64)
    for coded in batches:
        pattern = coded.pattern
        rebuilt = coded.reconstruction(sae)
        for inside, own, decoder in used_rows(sae, pattern):
            direction = strongest_rows(decoder)[1]
            numbers = pattern.latents[inside].cpu()
            for total, rows in zip(along, (rebuilt - mean, coded.targets - rebuilt), strict=True):
                for source, of_source in enumerate(sae.wiring.shaped(evened(sae, rows)).unbind(1)):
                    dots = sums.code_gradients(own, of_source, direction) * coded.values[inside]
                    total[:, source].index_add_(0, numbers, dots.cpu().double())
        squares += sums.latent_sums(pattern, coded.values.square()).cpu()
        firings += pattern.latents.bincount(minlength=sae.latents).cpu()
    along[1] += squares[:, None] * torch.cat(overlaps)  # errors without the latent
    here = along[:, latents, strongest]
    ratios = (along / here[..., None]).index_put_(
        (torch.arange(2)[:, None], latents, strongest), along.new_tensor(-torch.inf)
    )
    in_reconstruction, in_error = ratios.amax(2)
    is_measured = (firings >= FEWEST_FIRINGS) & (here > 0).all(0)
    is_own = is_measured & (relative.amax(1) > ONLY)
    is_own &= (in_reconstruction < MOST_IN_RECONSTRUCTION) & (in_error < MOST_IN_ERROR)
    sources = np.array(names)[strongest.numpy()]
    return {
        "relative_norm": relative[:, -1].numpy(),
        "relative_norms": pyarrow.array(relative.tolist(), pyarrow.list_(pyarrow.float32())),
        "strongest_source": sources,
        "reconstruction_ratio": pyarrow.array(in_reconstruction.numpy(), mask=~is_measured.numpy()),
        "error_ratio": pyarrow.array(in_error.numpy(), mask=~is_measured.numpy()),
        "owner": pyarrow.array(sources, mask=~is_own.numpy()),
    }


def verdicts(table: pyarrow.Table) -> list[str | None]:
    """For each feature: `own`, `shared` or None; or `artefact` or `rare` if its norms alone make it one source's."""
    rows = table.select(["owner", "relative_norms", "error_ratio", "count", "density"]).to_pylist()

    def verdict(
        owner: str | None, relative_norms: list[float], error_ratio: float | None, count: int, density: float
    ) -> str | None:
        if owner or not density:
            return owner and "own"
        if max(relative_norms) > ONLY:
            if error_ratio is None and count < FEWEST_FIRINGS:
                return "rare"
            return "artefact"
        return "shared" if min(relative_norms) >= 1 - SHARED else None

    return [verdict(**row) for row in rows]
