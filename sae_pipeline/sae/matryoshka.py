"""Matryoshka (Bussmann et al., 2025): BatchTopK, with every prefix of the dictionary reconstructing by itself."""

from itertools import accumulate

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.sae.base import Batch, Loss
from sae_pipeline.sae.batchtopk import BatchTopK

GROUPS = (1 / 32, 1 / 16, 1 / 8, 1 / 4)


class Matryoshka(BatchTopK):
    prefixes: Tensor

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        ends = {max(1, round(share * self.latents)) for share in accumulate(config.groups or GROUPS)}
        self.register_buffer("prefixes", torch.tensor(sorted({*ends, self.latents})), persistent=False)

    def loss(self, batch: Batch) -> Loss:
        codes = self.sparse_codes(batch)
        group = torch.bucketize(codes.pattern.latents, self.prefixes, right=True)
        errors, residuals = self.nested_errors(codes, group, len(self.prefixes), batch)
        return Loss((errors @ batch.weights).mean(), codes, errors[-1], residuals[-1])
