"""Selection for x86 processors without bfloat16, where an 8-bit product is far faster than a float32 one.

The 8-bit product, raised by a few times its own error, only names candidates. Those are computed again in float32,
and the selection is made among them. So values are exact, and only a rare entry at the very cut-off is missed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sae_pipeline.kernels import cpu_bytes
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.kernels.cpu import Cpu, keep_largest
from sae_pipeline.kernels.cpu_blocks import ROWS, Instructions
from sae_pipeline.kernels.pattern import Pattern
from sae_pipeline.kernels.portable import Selection

_TILE_ROWS = 32 * ROWS
_LATENTS_PER_ENTRY = 32
"""With denser codes, computing the candidates again costs more than screening saves."""


class Screened(Cpu):
    name = "numba, with 8-bit screening"

    def __init__(self, instructions: Instructions) -> None:
        super().__init__()
        self._instructions = instructions
        self._tile = torch.empty((0, 0), dtype=torch.bfloat16)

    def _tile_dtype(self, x: Tensor) -> torch.dtype:
        return self._tile.dtype

    def _tiles(self, x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[int, Tensor]]:
        if self._tile.shape[1] != len(weight):
            self._tile = self._tile.new_empty((_TILE_ROWS, len(weight)))
        packed = cpu_bytes.pack_weights(weight, self._instructions)
        for start in range(0, len(x), _TILE_ROWS):
            rows = x[start : start + _TILE_ROWS]
            tile = self._tile[: len(rows)]
            cpu_bytes.upper_bounds(cpu_bytes.pack_inputs(rows), packed, bias, tile)
            yield start, tile

    def _exact(self, candidates: Selection, x: Tensor, weight: Tensor, bias: Tensor) -> Selection:
        pattern = candidates[0]
        return pattern, self.code_gradients(pattern, x, weight).add_(bias[pattern.latents])

    def top_k(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Selection:
        if k * _LATENTS_PER_ENTRY > len(weight):
            return backend_for(x.device).top_k(x, weight, bias, k)
        candidates = super().top_k(x, weight, bias, k + k // 2 + 4)
        pattern, exact = self._exact(candidates, x, weight, bias)
        values, places = exact.view(len(x), -1).topk(k, sorted=False)
        return Pattern.of_grid(pattern.latents.view(len(x), -1).gather(1, places), len(weight)), values.flatten()

    def batch_top_k(self, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Selection:
        if count * _LATENTS_PER_ENTRY > len(x) * len(weight):
            return backend_for(x.device).batch_top_k(x, weight, bias, count)
        candidates = super().batch_top_k(x, weight, bias, count + count // 2)
        return keep_largest(self._exact(candidates, x, weight, bias), count)

    def positive(self, x: Tensor, weight: Tensor, bias: Tensor, capacity: int | None) -> Selection:
        pattern, values = self._exact(super().positive(x, weight, bias, capacity), x, weight, bias)
        fires = values > 0
        return pattern.only(fires), values[fires]
