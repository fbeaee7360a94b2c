"""Nested TopK (MSAE; Zaigrajew et al., 2025): the losses at several sparsities of one dictionary. It infers at k."""

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.architectures.topk import TopK
from sae_pipeline.dictionary.base import Defaults, Loss
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.dictionary.shared_top import shared_top
from sae_pipeline.kernels import ops


class NestedTopK(TopK):
    defaults = Defaults(lr=2, encoder_rate=0.5, bias_rate=6, decay_fraction=0.7, lift=1)
    level_of_rank: Tensor
    level_weights: Tensor

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        self.levels = sorted(
            {min(level, self.split.latents) for level in [self.k, *(config.levels or [2 * self.k, 4 * self.k])]}
        )
        count = len(self.levels)
        if config.weighting == "reverse":
            weights = torch.arange(count, 0, -1.0)
        else:
            weights = torch.ones(count)
        level_of_rank = torch.bucketize(torch.arange(self.levels[-1]), torch.tensor(self.levels), right=True)
        self.register_buffer("level_of_rank", level_of_rank, persistent=False)
        self.register_buffer("level_weights", weights / weights.sum(), persistent=False)

    def loss(self, batch: Batch) -> Loss:
        codes = ops.top_k(batch.inputs, self.encoder, self.b_enc, min(self.levels[-1], self.latents)).relu()
        level = self._first_levels(codes.values.detach().view(len(batch.inputs), -1)).flatten()
        if not self.split.is_whole:
            is_kept = level < len(self.levels)
            codes, level = codes.only(is_kept), level[is_kept]
        errors, residuals = self.nested_errors(codes, level, len(self.levels), batch)
        own = self.levels.index(self.k)
        at_k = codes.with_values(codes.values * (level <= own))
        return Loss(self.level_weights @ errors @ batch.weights, at_k, errors[own], residuals[own])

    def _first_levels(self, values: Tensor) -> Tensor:
        """For each row's candidates, the number of levels that leave it out."""
        if self.split.is_whole:
            order = values.argsort(descending=True, stable=True)
            return torch.empty_like(order).scatter(1, order, self.level_of_rank.expand_as(order))
        return torch.stack([~shared_top(values, level, self.split.ranks).is_kept for level in self.levels]).sum(0)
