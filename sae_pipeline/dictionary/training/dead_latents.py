"""Latents that have stopped firing, and the two ways to revive them: the AuxK loss, and lifting their bias."""

import torch
from torch import Tensor

from sae_pipeline.dictionary.auxk import aux_errors
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.dictionary.training.recipe import Recipe

_FEWEST_AUX_ROWS = 128
_MOST_AUX_ROWS = 512
"""AuxK sees an eighth of a batch, within these: dead latents have no other gradient, so a noisy one is enough."""
_TURN = 7919
"""A prime, so that the list of dead latents starts at another one each time."""


class DeadLatents:
    """Its tensors change in place, for CUDA graphs."""

    def __init__(self, sae: Sae, recipe: Recipe, *, pads_list: bool) -> None:
        """With `pads_list`, the list has one of two lengths, so that a few CUDA graphs serve the whole run."""
        device = sae.b_dec.device
        self._sae = sae
        self._recipe = recipe
        self._pads_list = pads_list
        self.idle_steps = torch.zeros(sae.latents, dtype=torch.int64, device=device)
        """For each latent, the steps since it last fired."""
        self._is_reviving = torch.zeros(sae.latents, dtype=torch.bool, device=device)
        self._reviving_first = torch.zeros_like(self.idle_steps)
        self.listed = self._reviving_first[:0]
        """The numbers of the latents that AuxK trains, followed by any padding."""
        self.all_listed = 0
        """The length of that list, summed over the dictionary's parts."""

    @property
    def mask(self) -> Tensor:
        return self.idle_steps >= self._recipe.dead_steps

    def share_dead(self) -> float:
        return float(self._sae.split.mean(self.mask.float()))

    def record(self, fired: Tensor) -> None:
        """`fired` has the number of rows that each latent fired on in this step."""
        self.idle_steps.add_(1).mul_(fired == 0)

    def choose(self, step: int) -> None:
        """Picks at most 4·d dead latents for AuxK, in turns, so that its cost stays bounded. It waits for a GPU."""
        if self._recipe.aux_weight:
            dead = self.mask.nonzero()[:, 0]
            counts = self._sae.split.ranks.gather(torch.tensor(len(dead)))
            before = int(counts[: self._sae.split.ranks.number].sum())
            places = torch.arange(before, before + len(dead), device=dead.device)
            chosen = dead[(places - step * _TURN) % max(int(counts.sum()), 1) < 4 * self._sae.width]
            self._is_reviving.zero_().index_fill_(0, chosen, True)
        self.update_list()

    def update_list(self) -> None:
        length = int(self._is_reviving.sum())
        if self._pads_list and length:
            short = self._sae.width // 2
            length = short if length <= short else 4 * self._sae.width
        self._reviving_first.copy_((~self._is_reviving).byte().argsort(stable=True))
        self.listed = self._reviving_first[:length]
        self.all_listed = int(self._sae.split.total(torch.tensor(len(self.listed))))

    def aux_loss(self, batch: Batch, residual: Tensor, is_plain: Tensor) -> Tensor:
        """How badly the listed latents reconstruct the residual, on the rows that `is_plain` marks."""
        size = self._recipe.batch_size
        stride = max(size // _MOST_AUX_ROWS, min(size // _FEWEST_AUX_ROWS, 8), 1)
        rows = batch.ranks.strided(size, stride)
        is_dead = self._is_reviving[self.listed]
        errors = aux_errors(self._sae, self.listed, is_dead, self.all_listed, batch.inputs[rows], residual[rows])
        return self._recipe.aux_weight * stride * (errors @ (batch.weights * is_plain)[rows])

    def lift(self, step: int, deviation: float) -> None:
        """Raises their bias. AuxK turns a dead latent to where it is needed, but may never get it to fire."""
        if self._recipe.lift:
            amount = self._recipe.lift * self._recipe.rate(step) * deviation
            self._sae.b_enc.data.add_(self.mask, alpha=amount)

    def state(self) -> dict[str, Tensor]:
        """Under the names that checkpoints hold. Each has an entry for every latent."""
        return {"idle_steps": self.idle_steps, "reviving": self._is_reviving}
