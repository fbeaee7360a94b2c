"""Selection for x86 processors, where an 8-bit product is faster than one in float32 or, without AMX, in bfloat16.

The 8-bit product, raised by a few times its own error, only names candidates. Those are computed again in float32,
and the selection is made among them. So values are exact, and only a rare entry at the very cut-off is missed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sae_pipeline.kernels.cpu import quantized, selection
from sae_pipeline.kernels.cpu.backend import Cpu, keep_largest
from sae_pipeline.kernels.cpu.blocks import Instructions
from sae_pipeline.kernels.pattern import Pattern
from sae_pipeline.kernels.portable import Selection

_TILE_ENTRIES = 12 << 20
_FEWEST_TILE_ROWS = 192
_LATENTS_PER_ENTRY = 32
"""With denser codes, computing the candidates again costs more than screening saves."""


class Screened(Cpu):
    name = "numba, with 8-bit screening"

    def __init__(self, instructions: Instructions) -> None:
        super().__init__()
        self._instructions = instructions
        self._unscreened = Cpu()
        self._tile = torch.empty((0, 0), dtype=torch.bfloat16)

    def _tiles(self, x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[int, Tensor]]:
        instructions = self._instructions
        inputs = quantized.pack_inputs(x, instructions)
        weights = quantized.pack_weights(weight, bias, instructions)
        fitting = _TILE_ENTRIES // weights.height // instructions.rows * instructions.rows
        height = min(max(fitting, _FEWEST_TILE_ROWS), instructions.tile_rows)
        if self._tile.shape != (height, weights.height):
            self._tile = self._tile.new_empty((height, weights.height))
        for start in range(0, len(x), height):
            bounds = quantized.upper_bounds(inputs.rows(start, height), weights, instructions, self._tile)
            yield start, bounds[: len(x) - start]

    def _exact(self, candidates: Selection, x: Tensor, weight: Tensor, bias: Tensor) -> Selection:
        pattern = candidates[0]
        return pattern, self.code_gradients(pattern, x, weight).add_(bias[pattern.latents])

    def top_k(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Selection:
        if k * _LATENTS_PER_ENTRY > len(weight):
            return self._unscreened.top_k(x, weight, bias, k)
        candidates, bounds = self._top_of_tiles(x, weight, bias, k + k // 2 + 4, self._tile.dtype)
        latents = torch.empty((len(x), k), dtype=torch.int64)
        values = torch.empty((len(x), k))
        tensors = x, weight, bias, candidates, bounds.view(torch.int16), latents, values
        selection.exact_top_k(*(each.contiguous().numpy() for each in tensors))
        return Pattern.of_grid(latents, len(weight)), values.flatten()

    def batch_top_k(self, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Selection:
        if count * _LATENTS_PER_ENTRY > len(x) * len(weight):
            return self._unscreened.batch_top_k(x, weight, bias, count)
        candidates = super().batch_top_k(x, weight, bias, count + count // 2)
        return keep_largest(self._exact(candidates, x, weight, bias), count)

    def positive(self, x: Tensor, weight: Tensor, bias: Tensor, capacity: int | None) -> Selection:
        pattern, values = self._exact(super().positive(x, weight, bias, capacity), x, weight, bias)
        fires = values > 0
        return pattern.only(fires), values[fires]
