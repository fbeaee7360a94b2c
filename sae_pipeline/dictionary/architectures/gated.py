"""Gated (Rajamanoharan et al., 2024): the gate g decides whether a latent fires, and a rescaled g how strongly.

The paper's magnitude is (g - b_gate) · exp(r_mag) + b_mag. Here its two biases are one, `b_jump`.
"""

import torch
from torch import Tensor, nn

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Defaults, Loss, Sae
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.kernels import ops


class Gated(Sae):
    opens_saelens = "gated"
    default_aux_weight = 0.0
    defaults = Defaults(nested_dropout=1 / 8)
    penalty_start = 4.0
    latent_axes = Sae.latent_axes | {"r_mag": 0, "b_jump": 0}
    signal_scaled = (*Sae.signal_scaled, "b_jump")
    rates = Sae.rates | {"b_enc": 4, "b_jump": 4}

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        self.r_mag = nn.Parameter(torch.zeros(self.latents))
        self.b_jump = nn.Parameter(torch.zeros(self.latents))

    def activate(self, pre: Tensor) -> Tensor:
        return (pre * self.r_mag.exp() + self.b_jump).relu() * (pre > 0)

    def loss(self, batch: Batch) -> Loss:
        gate = ops.positive(batch.inputs, self.encoder, self.b_enc, batch.sparsity.capacity).relu()
        magnitude = gate.values * gate.per_entry(self.r_mag.exp()) + gate.per_entry(self.b_jump)
        loss = self.reconstruction_loss(gate.with_values(magnitude.relu() * (gate.values > 0)), batch)
        # The step has no gradient, so the gate learns by reconstructing on its own.
        from_gate = self.reconstruction_loss(gate, batch).total
        return self.penalized(loss._replace(total=loss.total + from_gate), self.penalty(gate, batch), batch)

    def firing_margin(self, pre: Tensor) -> Tensor:
        return torch.minimum(pre, pre + self.b_jump / self.r_mag.exp())

    def saelens_form(self) -> tuple[str, dict[str, Tensor]]:
        return "gated", {
            "b_gate": self.b_enc,
            "r_mag": self.r_mag,
            "b_mag": self.b_jump + self.b_enc * self.r_mag.exp(),
        }

    def load_saelens_form(self, tensors: dict[str, Tensor]) -> None:
        b_gate = tensors["b_gate"]
        r_mag = tensors["r_mag"]
        super().load_saelens_form({"b_enc": b_gate, "r_mag": r_mag, "b_jump": tensors["b_mag"] - b_gate * r_mag.exp()})
