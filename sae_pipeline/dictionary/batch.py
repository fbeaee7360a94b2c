"""What an architecture's loss is given in a training step."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from sae_pipeline.dictionary.ranks import ALONE, Ranks


class Sparsity(NamedTuple):
    """How sparse this step's codes are to be."""

    coefficient: Tensor
    """Of the sparsity penalty, where there is one."""
    k: int | None = None
    """The active latents per row, if that is not yet the final number."""
    capacity: int | None = None
    """The room for non-zero codes, where a CUDA graph needs a fixed size. `ops.positive` takes it."""


@dataclass
class Batch:
    """One device's rows for a training step."""

    inputs: Tensor
    """[rows, d] for the encoder: centred and preconditioned, so `b_dec` is not subtracted from them."""
    targets: Tensor
    """[rows, d] to reconstruct. For a transcoder with a skip, what that leaves, with the gradient that trains it."""
    weights: Tensor
    """[rows]: with these, squared errors sum to the batch's FVU, or to its row-normalized error."""
    sparsity: Sparsity
    deviation: float = 1.0
    """The targets' deviation per dimension. Settings that have a scale are multiples of it."""
    scales: Tensor | None = None
    """[rows]: a row counts as it would if it were multiplied by this. `weights` have the square already."""
    frequency_rank: Tensor | None = None
    """[latents]: each latent's rank by how often it fires, with 0 for the commonest."""
    prefixes: Tensor | None = None
    """[rows]: for nested dropout, how many of the commonest latents may reconstruct the row."""
    ranks: Ranks = ALONE
    """The ranks that each have some of the rows of the whole batch."""
