"""BatchTopK (Bussmann et al., 2024): the batch keeps its k · rows largest pre-activations.

At inference one threshold takes the batch's place. It is fitted on training rows whenever a checkpoint is written.
"""

import torch
from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Defaults, Sae
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.dictionary.shared_top import shared_top
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.ops import Codes


class BatchTopK(Sae):
    defaults = Defaults(nested_dropout=1 / 8, lr=2, encoder_rate=0.5, bias_rate=6, decay_fraction=0.7, lift=1)
    latent_axes = Sae.latent_axes | {"threshold": 0}
    threshold: Tensor

    def __init__(self, width: int, config: Training) -> None:
        super().__init__(width, config)
        self.register_buffer("threshold", torch.zeros(self.latents))

    def activate(self, pre: Tensor) -> Tensor:
        return pre * (pre > self.threshold)

    def sparse_codes(self, batch: Batch) -> Codes:
        count = (batch.sparsity.k or self.k) * len(batch.inputs) * batch.ranks.count
        codes = ops.batch_top_k(batch.inputs, self.encoder, self.b_enc, count).relu()
        ranks = batch.ranks if self.split.is_whole else self.split.ranks
        if ranks.count == 1:
            return codes
        return codes.only(shared_top(codes.values[None], count, ranks).is_kept[0])

    def firing_margin(self, pre: Tensor) -> Tensor:
        return pre - self.threshold

    def raise_threshold(self, amount: Tensor) -> None:
        self.threshold.add_(amount).clamp_(min=0)

    def saelens_form(self) -> tuple[str, dict[str, Tensor]]:
        return "jumprelu", {"b_enc": self.b_enc, "threshold": self.threshold}
