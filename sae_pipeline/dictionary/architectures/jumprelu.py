"""JumpReLU (Rajamanoharan et al., 2024): z · H(z - θ), with a threshold learned per latent and an L0 penalty."""

from typing import Any

import torch
from torch import Tensor, nn

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Defaults, Loss, Sae
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.kernels import ops

BANDWIDTH = 0.4
"""By default, times the mean threshold. The share of entries inside the kernel then stays about the same."""


class JumpReLU(Sae):
    opens_saelens = "jumprelu"
    defaults = Defaults(nested_dropout=1 / 8)
    penalty_start = 1.5
    latent_axes = Sae.latent_axes | {"threshold": 0}
    signal_scaled = (*Sae.signal_scaled, "threshold")
    rates = Sae.rates | {"threshold": 4}

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        self.threshold = nn.Parameter(torch.zeros(self.latents))

    def activate(self, pre: Tensor) -> Tensor:
        return pre.relu() * (pre > self.threshold)

    def loss(self, batch: Batch) -> Loss:
        typical = self.split.mean(self.threshold.detach()).clamp(min=0.1 * batch.deviation)
        if self.config.bandwidth:
            bandwidth = self.config.bandwidth * batch.deviation
        else:
            bandwidth = BANDWIDTH * typical
        # Below θ - ε/2 there is neither a value nor a gradient.
        floor = (self.threshold.detach() - bandwidth / 2).clamp(min=0)
        near = ops.positive(batch.inputs, self.encoder, self.b_enc - floor, batch.sparsity.capacity)
        z = near.values + near.per_entry(floor)
        threshold = near.per_entry(self.threshold)
        values, steps = jump(z, threshold, bandwidth)
        return self.penalized(self.reconstruction_loss(near.with_values(values), batch), steps.sum(), batch)

    def firing_margin(self, pre: Tensor) -> Tensor:
        return pre - self.threshold.clamp(min=0)

    def raise_threshold(self, amount: Tensor) -> None:
        self.threshold.data.clamp_(min=0).add_(amount).clamp_(min=0)

    def saelens_form(self) -> tuple[str, dict[str, Tensor]]:
        return "jumprelu", {"b_enc": self.b_enc, "threshold": self.threshold}


class _Jump(torch.autograd.Function):
    """With K the rectangle on (-½, ½):  ∂(z·H)/∂θ = -(θ/ε) K((z - θ)/ε),  ∂H/∂θ = -(1/ε) K((z - θ)/ε)."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, threshold: Tensor, bandwidth: Tensor | float) -> tuple[Tensor, Tensor]:
        step = (z > threshold).to(z.dtype)
        ctx.save_for_backward(step, threshold, ((z - threshold).abs() < bandwidth / 2) / bandwidth)
        return z * step, step

    @staticmethod
    def backward(ctx: Any, to_values: Tensor, to_steps: Tensor) -> tuple[Tensor, Tensor, None]:
        step, threshold, kernel = ctx.saved_tensors
        return to_values * step, -(to_values * threshold + to_steps) * kernel, None


def jump(z: Tensor, threshold: Tensor, bandwidth: Tensor | float) -> tuple[Tensor, Tensor]:
    """The activation z · H(z - θ), and the step H(z - θ)."""
    values, steps = _Jump.apply(z, threshold, bandwidth)
    return values, steps
