"""The directions of a dictionary's latents, and the nearest among another's."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize

from sae_pipeline.dictionary.base import Sae, evened
from sae_pipeline.dictionary.large_matrices import row_blocks
from sae_pipeline.kernels.choice import largest_products


@dataclass(frozen=True)
class Directions:
    """Decoder rows at unit length. They come to the device a block at a time, so the decoder may be of any size."""

    decoder: Tensor
    device: torch.device | None = None
    """Where they are used: the decoder's own device when unset."""
    scales: Tensor | None = None
    """What each column is first multiplied by."""

    @classmethod
    def of(cls, sae: Sae) -> Self:
        """With all the sites that it writes at one scale."""
        scales = evened(sae, torch.ones_like(sae.b_dec.data)) if len(sae.wiring.decoders) > 1 else None
        return cls(sae.W_dec.data, sae.b_dec.device, scales)

    def __len__(self) -> int:
        return len(self.decoder)

    @property
    def width(self) -> int:
        return self.decoder.shape[1]

    def only(self, latents: Tensor) -> "Directions":
        return replace(self, decoder=self.decoder[latents.to(self.decoder.device)])

    def blocks(self, latents: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
        """Of all the latents or of those, each with its place among them."""
        for span, rows in row_blocks(self.decoder, self.device or self.decoder.device, latents):
            yield span, normalize(rows.float() if self.scales is None else rows * self.scales)

    def nearest(self, others: "Directions", count: int = 1, latents: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """[latents, count] on the CPU: the largest cosines with the others, in falling order, and those latents."""
        found = [others._closest_to(rows, count) for _, rows in self.blocks(latents)]
        return torch.cat([cosines for cosines, _ in found]), torch.cat([numbers for _, numbers in found])

    def _closest_to(self, queries: Tensor, count: int) -> tuple[Tensor, Tensor]:
        cosines = []
        numbers = []
        for span, rows in self.blocks():
            values, places = largest_products(queries, rows, min(count, len(rows)))
            cosines.append(values.cpu())
            numbers.append(places.cpu() + span.start)
        best, order = torch.cat(cosines, 1).sort(descending=True, stable=True)
        return best[:, :count], torch.cat(numbers, 1).gather(1, order[:, :count])
