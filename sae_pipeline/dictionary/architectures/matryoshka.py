"""Matryoshka (Bussmann et al., 2025): BatchTopK, with every prefix of the dictionary reconstructing by itself.

While it trains, a latent belongs to the group that its frequency puts it in, and a group learns from only two errors:
that of the prefix which it ends, and that of the whole dictionary.
"""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.architectures.batchtopk import BatchTopK
from sae_pipeline.dictionary.base import Defaults, Loss
from sae_pipeline.dictionary.batch import Batch

FIRST_GROUPS = (1 / 32, 1 / 16, 1 / 8, 1 / 4)
"""Those of a checkpoint that names none."""


class Matryoshka(BatchTopK):
    defaults = Defaults(
        k_start=2,
        lr=3,
        encoder_rate=0.4,
        bias_rate=3,
        decay_fraction=0.7,
        lift=5,
        recorded={"groups": [1 / 64, 1 / 32, 5 / 64, 3 / 16, 5 / 16]},
    )
    is_ordered = True
    prefixes: Tensor

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        latents = self.split.latents
        ends = {max(1, round(share * latents)) for share in accumulate(config.groups or FIRST_GROUPS)}
        self.register_buffer("prefixes", torch.tensor(sorted({*ends, latents})), persistent=False)

    @property
    def group_ends(self) -> list[int]:
        return list(self.prefixes.tolist())

    def loss(self, batch: Batch) -> Loss:
        codes = self.sparse_codes(batch)
        groups = len(self.prefixes)
        assert batch.frequency_rank is not None
        group = torch.bucketize(batch.frequency_rank, self.prefixes, right=True)[codes.pattern.latents]
        grouped = codes.with_values(self.capped(codes.values)).in_groups(group, groups)
        errors, residual = _PrefixErrors.apply(self.decoded(grouped), self.b_dec, batch.targets)
        return Loss((errors @ batch.weights).mean(), codes, errors[-1], residual)


class _PrefixErrors(torch.autograd.Function):
    """[groups, rows] squared errors and the last residual, from each group's reconstruction [groups · rows, d].

    The bias goes with the first group. The work is done in place, since these are the step's largest tensors.
    """

    @staticmethod
    def forward(ctx: Any, parts: Tensor, bias: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        residuals = ctx.residuals = parts.detach().view(-1, *targets.shape)
        residuals[0].add_(bias).sub_(targets)
        for before, residual in pairwise(residuals):
            residual.add_(before)
        last = residuals[-1].clone()
        ctx.mark_non_differentiable(last)
        ctx.set_materialize_grads(False)
        return residuals.norm(dim=2).square(), last

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor, Tensor, Tensor | None]:
        to_parts = ctx.residuals
        factors = 2 * grad[..., None]
        whole = to_parts[-1].mul_(factors[-1])
        torch.addcmul(whole, to_parts[:-1], factors[:-1], out=to_parts[:-1])
        return to_parts.flatten(0, 1), to_parts[0].sum(0), -to_parts[0] if ctx.needs_input_grad[2] else None
