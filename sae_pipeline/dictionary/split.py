"""A dictionary whose latents are shared out among ranks.

Every rank sees the whole batch, and holds one stretch of the latents, its *part*. The ranks select their codes
together and sum their reconstructions. Each then has the whole error, and so all that its own gradients need.
Tensors without a latent axis, such as `b_dec`, are trained on every rank alike.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sae_pipeline.dictionary.ranks import ALONE, Ranks
from sae_pipeline.dictionary.shared_top import shared_top
from sae_pipeline.kernels import ops
from sae_pipeline.kernels.ops import Codes

_VALUES_PER_MESSAGE = 1 << 20


@dataclass(frozen=True)
class Split:
    """With one rank, which is the usual case, its part is the whole dictionary and nothing is sent."""

    latents: int
    """Of the whole dictionary."""
    ranks: Ranks = ALONE

    @property
    def is_whole(self) -> bool:
        return self.ranks.count == 1

    def part_of(self, rank: int) -> slice:
        """As `torch.chunk` cuts, since distributed checkpoints expect that."""
        size = -(-self.latents // self.ranks.count)
        return slice(min(rank * size, self.latents), min((rank + 1) * size, self.latents))

    @property
    def own(self) -> slice:
        return self.part_of(self.ranks.number)

    def holds(self, numbers: Tensor) -> Tensor:
        """Which of these latents of the whole dictionary are in this rank's part."""
        return torch.logical_and(numbers >= self.own.start, numbers < self.own.stop)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the parts. A loss that is made from it gives each part its own gradient."""
        if self.is_whole:
            return tensor
        summed: Tensor = _Total.apply(tensor, self.ranks)
        return summed

    def mean(self, per_latent: Tensor) -> Tensor:
        if self.is_whole:
            return per_latent.mean()
        return self.total(per_latent.sum()) / self.latents

    def kth_largest(self, values: Tensor, k: int) -> Tensor:
        """[rows, 1], of each row's values in all parts."""
        if self.is_whole:
            return values.topk(k, sorted=False).values.amin(1, keepdim=True)
        return shared_top(values, k, self.ranks).smallest

    def top_k(self, x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> Codes:
        """Those of each row's k largest pre-activations that are in this part."""
        codes = ops.top_k(x, encoder, bias, min(k, len(encoder))).relu()
        if self.is_whole:
            return codes
        return codes.only(shared_top(codes.values.view(len(x), -1), k, self.ranks).is_kept.flatten())

    def gathered(self, per_latent: Tensor) -> Tensor:
        """[latents], from each part's vector. It is not for use in a step, since it grows with the dictionary."""
        padded = pad(per_latent, (0, self.part_of(0).stop - len(per_latent)))
        return self.ranks.gather(padded).flatten()[: self.latents]

    def send_to_first(self, own: Tensor, whole: Tensor | None, numbers: Tensor | None = None) -> None:
        """Copies every part's rows into the first rank's `whole`, a few at a time. `numbers` renumbers the latents."""
        if self.is_whole and numbers is None:
            assert whole is not None
            whole.copy_(own)
            return
        rows_at_once = max(_VALUES_PER_MESSAGE // own[0].numel(), 1)
        if whole is None:
            for rows in own.split(rows_at_once):
                self.ranks.send_to_first(rows.cpu())
            return
        numbers = torch.arange(self.latents) if numbers is None else numbers.cpu()
        for rank in range(self.ranks.count):
            for block, places in enumerate(numbers[self.part_of(rank)].split(rows_at_once)):
                if rank:
                    rows = torch.empty((len(places), *own.shape[1:]), dtype=own.dtype)
                    self.ranks.receive(rows, rank)
                else:
                    rows = own[block * rows_at_once :][:rows_at_once].cpu()
                whole[places] = rows


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Ranks) -> Tensor:
        return ranks.sum(tensor.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
