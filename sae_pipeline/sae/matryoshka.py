"""Matryoshka (Bussmann et al., 2025): BatchTopK, with every prefix of the dictionary reconstructing by itself."""

from itertools import accumulate
from typing import Annotated, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from sae_pipeline.config.architectures import ArchitectureSettings
from sae_pipeline.config.fields import Positive
from sae_pipeline.config.saes import Training
from sae_pipeline.sae.base import Batch, Loss
from sae_pipeline.sae.batchtopk import BatchTopK

GROUPS = (1 / 32, 1 / 16, 1 / 8, 1 / 4)


class Settings(ArchitectureSettings):
    groups: Annotated[list[Annotated[Positive, Field(lt=1)]], Field(min_length=1)] | None = None
    """Each group's share of the dictionary. The rest is the last group."""

    @model_validator(mode="after")
    def _groups_leave_a_rest(self) -> Self:
        if self.groups and sum(self.groups) >= 1:
            raise ValueError("`groups` must sum to less than 1, since the rest is the last group")
        return self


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
