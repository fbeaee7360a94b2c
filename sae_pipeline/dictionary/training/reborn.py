"""Reborn latents have everything to learn, while the others should stay where they are."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.optimizer import Optimizer


class RebornLatents:
    def __init__(self, sae: Sae, optimizer: Optimizer, numbers: Tensor, rate: float, ranks: Ranks) -> None:
        """`rate` is their multiple of the learning rate."""
        numbers = numbers[sae.split.holds(numbers)] - sae.split.own.start
        chosen = torch.zeros_like(sae.b_enc.data).index_fill_(0, numbers.to(sae.b_enc.device), 1)
        ranks.from_first(chosen)
        self.numbers = chosen.nonzero()[:, 0]
        self._sae = sae
        self._optimizer = optimizer
        self._rate = rate

    def in_whole(self) -> list[int]:
        """Their numbers in the whole dictionary."""
        split = self._sae.split
        return [
            number for part in split.ranks.gather_objects((self.numbers + split.own.start).tolist()) for number in part
        ]

    @contextmanager
    def boosted_lr(self) -> Iterator[None]:
        """Multiplies their learning rate for the step within.

        The kernels have one rate for a whole weight, so the step is lengthened afterwards.
        """
        if not len(self.numbers):
            yield
            return
        weights = [self._sae.encoder.data, self._sae.b_enc.data, self._sae.W_dec.data]
        before = [weight[self.numbers] for weight in weights]
        yield
        for weight, old in zip(weights, before, strict=True):
            weight[self.numbers] = old.lerp_(weight[self.numbers], self._rate)
        decoder = self._sae.W_dec.data
        decoder[self.numbers] = normalize(decoder[self.numbers])
        self._optimizer.refresh()
