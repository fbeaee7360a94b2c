"""TopK (Gao et al., 2024): each row keeps its k largest pre-activations."""

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Defaults, Sae
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.kernels.ops import Codes


class TopK(Sae):
    opens_saelens = "topk"
    defaults = Defaults(
        lr=4.4, encoder_rate=0.5, bias_rate=6, decay_fraction=0.7, lift=1, momentum=0.7, update_rate=0.45
    )

    def activate(self, pre: Tensor) -> Tensor:
        values, latents = pre.topk(self.k, sorted=False)
        return torch.zeros_like(pre).scatter(-1, latents, values.relu())

    def sparse_codes(self, batch: Batch) -> Codes:
        return self.split.top_k(batch.inputs, self.encoder, self.b_enc, self.k)

    def saelens_form(self) -> tuple[str, dict[str, Tensor]]:
        return "topk", {"b_enc": self.b_enc}
