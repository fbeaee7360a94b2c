"""Adjusting a sparsity penalty's coefficient until L0 is k."""

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae

_INTEGRAL_GAIN = 0.05


class SparsityController:
    """Proportional-integral control of the coefficient's logarithm. Its tensors change in place, for CUDA graphs."""

    def __init__(self, sae: Sae, device: str, known: float | None = None) -> None:
        fixed = sae.config.coefficient
        self._k = sae.k
        self.active = sae.penalty_start is not None and fixed is None
        start = (known or (sae.penalty_start or 1) / len(sae.b_dec)) if fixed is None else fixed
        self.coefficient = torch.tensor(float(start), device=device)
        self._integral = self.coefficient.log()

    def update(self, l0: Tensor) -> None:
        if self.active:
            excess = (l0 / self._k).log().clamp(-1, 1)
            self._integral.add_(excess, alpha=_INTEGRAL_GAIN).clamp_(-25, 5)
            self.coefficient.copy_((self._integral + excess).exp())

    def state(self) -> dict[str, Tensor]:
        """Under the names that checkpoints hold."""
        return {"coefficient": self.coefficient, "steering": self._integral}
