"""Nested TopK (MSAE; Zaigrajew et al., 2025): the losses at several sparsities of one dictionary. It infers at k."""

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.architectures.topk import TopK
from sae_pipeline.dictionary.base import Loss
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.kernels import ops


class NestedTopK(TopK):
    defaults = TopK.defaults._replace(nested_dropout=0)
    level_of_rank: Tensor
    level_weights: Tensor

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        self.levels = sorted(
            {min(level, self.latents) for level in [self.k, *(config.levels or [2 * self.k, 4 * self.k])]}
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
        codes = ops.top_k(batch.inputs, self.encoder, self.b_enc, self.levels[-1]).relu()
        order = codes.values.detach().view(-1, self.levels[-1]).argsort(descending=True, stable=True)
        level = torch.empty_like(order).scatter(1, order, self.level_of_rank.expand_as(order)).flatten()
        errors, residuals = self.nested_errors(codes, level, len(self.levels), batch)
        own = self.levels.index(self.k)
        at_k = codes.with_values(codes.values * (level <= own))
        return Loss(self.level_weights @ errors @ batch.weights, at_k, errors[own], residuals[own])
