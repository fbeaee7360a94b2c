"""TopK (Gao et al., 2024): each row keeps its k largest pre-activations."""

import torch
from torch import Tensor

from sae_pipeline.config.architectures import ArchitectureSettings
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.ops import Codes
from sae_pipeline.sae.base import Batch, Sae


class Settings(ArchitectureSettings):
    """It has no keys of its own."""


class TopK(Sae):
    opens_saelens = "topk"

    def activate(self, pre: Tensor) -> Tensor:
        values, latents = pre.topk(self.k, sorted=False)
        return torch.zeros_like(pre).scatter(-1, latents, values.relu())

    def sparse_codes(self, batch: Batch) -> Codes:
        return ops.top_k(batch.inputs, self.encoder, self.b_enc, self.k).relu()

    def saelens_form(self) -> tuple[str, dict[str, Tensor]]:
        return "topk", {"b_enc": self.b_enc}
