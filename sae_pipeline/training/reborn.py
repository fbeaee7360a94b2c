"""Reborn latents have everything to learn, while the others should stay where they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.sae.base import Sae
from sae_pipeline.training.optimizer import Optimizer
from sae_pipeline.training.ranks import Ranks


class Reborn:
    def __init__(self, sae: Sae, optimizer: Optimizer, numbers: Tensor, rate: float, ranks: Ranks) -> None:
        """`rate` is their multiple of the learning rate."""
        chosen = torch.zeros_like(sae.b_enc.data).index_fill_(0, numbers.to(sae.b_enc.device), 1)
        ranks.from_first(chosen)
        self.numbers, self._sae, self._optimizer, self._rate = chosen.nonzero()[:, 0], sae, optimizer, rate

    @contextmanager
    def hastened(self) -> Iterator[None]:
        """The kernels have one rate for a whole weight, so the step within is lengthened afterwards."""
        sae, numbers = self._sae, self.numbers
        weights = [sae.encoder.data, sae.b_enc.data, sae.W_dec.data] if len(numbers) else []
        before = [weight[numbers] for weight in weights]
        yield
        for weight, old in zip(weights, before, strict=True):
            moved = old.lerp_(weight[numbers], self._rate)
            weight[numbers] = normalize(moved) if weight is weights[-1] else moved
        if weights:
            self._optimizer.refresh()
