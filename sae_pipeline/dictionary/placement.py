"""Running a trained dictionary on a device that may be too small for it.

The encoder and the decoder of a *hosted* dictionary stay on the host, and all its other tensors are on the device.
"""

from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import WEIGHTS, read_sae
from sae_pipeline.dictionary.large_matrices import row_blocks
from sae_pipeline.kernels.pattern import Pattern
from sae_pipeline.kernels.portable import Portable

_SHARE_OF_DEVICE = 1 / 4
"""The rest is for a model, for codes, and for a cross-layer decoder's zeros."""


def is_too_large(checkpoint: Path, room: int) -> bool:
    return (checkpoint / WEIGHTS).stat().st_size > _SHARE_OF_DEVICE * room


def read_for_device(
    checkpoint: Path, project_root: Path, named_code: Collection[str], device: str, room: int, scratch: Path
) -> Sae:
    """One of our checkpoints, frozen. If it is too large for the device, it is hosted, and mapped from the disk."""
    is_large = is_too_large(checkpoint, room)
    sae = read_sae(checkpoint, project_root, named_code=named_code, scratch=scratch if is_large else None)
    sae.requires_grad_(False).eval()
    return hosted(sae, device) if is_large else sae.to(device)


def hosted(sae: Sae, device: str) -> Sae:
    encoder, decoder = sae.encoder, sae.W_dec
    del sae.encoder, sae.W_dec
    sae.to(device)
    sae.encoder, sae.W_dec = encoder, decoder
    return sae


@torch.no_grad()
def decode_sparse(sae: Sae, pattern: Pattern, values: Tensor) -> Tensor:
    """codes · W_dec. Of a hosted decoder, only the rows in use come to the device."""
    if not sae.is_hosted:
        return Portable().decode(pattern, values, sae.W_dec.data)
    total = values.new_zeros((pattern.height, sae.wiring.target_width))
    for inside, own, decoder in used_rows(sae, pattern):
        total += Portable().decode(own, values[inside], decoder)
    return total


def used_rows(sae: Sae, pattern: Pattern) -> Iterator[tuple[Tensor, Pattern, Tensor]]:
    """Blocks of the decoder's rows that the pattern uses.

    Each comes with a mask of the entries that use it, and with their pattern, which counts the block's rows from 0.
    """
    used, places = pattern.latents.unique(return_inverse=True)
    for span, decoder in row_blocks(sae.W_dec.data, places.device, used):
        inside = (places >= span.start) & (places < span.stop)
        own = Pattern.of_entries(pattern.rows[inside], places[inside] - span.start, pattern.height, len(decoder))
        yield inside, own, decoder


def sparse_form(codes: Tensor) -> tuple[Pattern, Tensor]:
    rows, latents = codes.nonzero(as_tuple=True)
    return Pattern.of_entries(rows, latents, *codes.shape), codes[rows, latents]
