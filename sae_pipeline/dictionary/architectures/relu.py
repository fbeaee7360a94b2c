"""ReLU with an L1 penalty (Bricken et al., 2023). Decoder rows have unit norm, so codes cannot shrink for free."""

from torch import Tensor

from sae_pipeline.dictionary.base import Defaults, Sae
from sae_pipeline.dictionary.batch import Batch
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.ops import Codes


class ReLU(Sae):
    opens_saelens = "standard"
    default_aux_weight = 0.0
    defaults = Defaults(nested_dropout=1 / 8)
    penalty_start = 3.0
    rates = Sae.rates | {"b_enc": 5}

    def activate(self, pre: Tensor) -> Tensor:
        return pre.relu()

    def sparse_codes(self, batch: Batch) -> Codes:
        return ops.positive(batch.inputs, self.encoder, self.b_enc, batch.sparsity.capacity).relu()

    def firing_margin(self, pre: Tensor) -> Tensor:
        return pre

    def saelens_form(self) -> tuple[str, dict[str, Tensor]]:
        return "standard", {"b_enc": self.b_enc}
