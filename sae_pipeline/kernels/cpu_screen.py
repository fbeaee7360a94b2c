"""Selection for x86 processors without bfloat16, where an 8-bit product takes half the time of a float32 one.

The 8-bit product, raised by a few times its own error, only names candidates. Those are computed again in float32,
and the selection is made among them. So values are exact, and only a rare entry at the very cut-off is missed.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.kernels.cpu import Cpu, keep_largest
from sae_pipeline.kernels.cpu_scalars import narrow, prange, threaded
from sae_pipeline.kernels.pattern import Pattern
from sae_pipeline.kernels.portable import Selection

_ROWS, _LATENTS = 512, 12288
"""Of one product. Its result must stay under 32 MB, past which the allocator maps fresh pages each time."""
_SLACK = np.float32(2.5 / math.sqrt(12))
"""Rounding to a step has a deviation of step / √12."""


def can_screen() -> bool:
    on_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return on_x86 and torch.backends.mkldnn.is_available() and hasattr(torch.ops.onednn, "qlinear_pointwise")


@threaded
def _quantize(matrix: Any, top: Any, zero: Any, out: Any, steps: Any, norms: Any) -> None:
    for i in prange(len(matrix)):
        row, bits, target = matrix[i], matrix[i].view(np.int32), out[i]
        largest, total = np.int32(1 << 24), np.float32(0)
        for j in range(len(row)):
            largest = max(largest, np.int32(bits[j] & 0x7FFFFFFF))  # on the bits, which vectorizes
            total += row[j] * row[j]
        steps[i], norms[i] = np.int32(largest).view(np.float32) / top, np.sqrt(total)
        scale = np.float32(1) / steps[i]
        for j in range(len(row)):
            target[j] = np.int32(np.rint(row[j] * scale) + zero)


@threaded
def _optimistic(
    product: Any, x_steps: Any, x_norms: Any, steps: Any, norms: Any, bias: Any, tile: Any, at: int
) -> None:
    for i in prange(len(product)):
        row, target = product[i], tile[i, at : at + len(bias)]
        step, by_step, by_norm = x_steps[i], _SLACK * x_norms[i], _SLACK * x_steps[i]
        for j in range(len(row)):
            target[j] = narrow(row[j] * step + bias[j] + by_step * steps[j] + by_norm * norms[j], target)


def _quantized(matrix: Tensor, top: int, zero: int) -> tuple[Tensor, Tensor, Tensor]:
    """With each row's step and norm."""
    out = torch.empty(matrix.shape, dtype=torch.uint8 if zero else torch.int8)
    steps, norms = torch.empty(len(matrix)), torch.empty(len(matrix))
    _quantize(matrix.contiguous().numpy(), np.float32(top), np.float32(zero), out.numpy(), steps.numpy(), norms.numpy())
    return out, steps, norms


class Screened(Cpu):
    name = "numba, with 8-bit screening"

    def __init__(self) -> None:
        super().__init__()
        self._tile = torch.empty((0, 0), dtype=torch.bfloat16)

    def _tile_dtype(self, x: Tensor) -> torch.dtype:
        return self._tile.dtype

    def _tiles(self, x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[int, Tensor]]:
        if self._tile.shape != (_ROWS, len(weight)):
            self._tile = self._tile.new_empty((_ROWS, len(weight)))
        blocks = []
        for first in range(0, len(weight), _LATENTS):
            # Seven bits, since AVX2 adds pairs of products in 16.
            codes, steps, norms = _quantized(weight[first : first + _LATENTS], 63, 0)
            own_bias = bias[first : first + _LATENTS].contiguous()
            blocks.append((first, torch.ops.onednn.qlinear_prepack(codes, [_ROWS, x.shape[1]]), steps, norms, own_bias))
        zeros = torch.zeros(_LATENTS, dtype=torch.int64)
        for start in range(0, len(x), _ROWS):
            rows, x_steps, x_norms = _quantized(x[start : start + _ROWS], 127, 128)
            for first, packed, steps, norms, own_bias in blocks:
                product = torch.ops.onednn.qlinear_pointwise(
                    rows, 1.0, 128, packed, steps, zeros[: len(steps)], None, 1.0, 0, torch.float32, "none", [], ""
                )
                parts = (product, x_steps, x_norms, steps, norms, own_bias, self._tile.view(torch.uint16))
                _optimistic(*(part.numpy() for part in parts), first)
            yield start, self._tile[: len(rows)]

    def _exact(self, candidates: Selection, x: Tensor, weight: Tensor, bias: Tensor) -> Selection:
        pattern = candidates[0]
        return pattern, self.code_gradients(pattern, x, weight).add_(bias[pattern.latents])

    def top_k(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Selection:
        candidates = super().top_k(x, weight, bias, min(k + k // 2 + 4, len(weight)))
        pattern, exact = self._exact(candidates, x, weight, bias)
        values, places = exact.view(len(x), -1).topk(k, sorted=False)
        return Pattern.of_grid(pattern.latents.view(len(x), -1).gather(1, places), len(weight)), values.flatten()

    def batch_top_k(self, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Selection:
        candidates = super().batch_top_k(x, weight, bias, count + count // 2)
        return keep_largest(self._exact(candidates, x, weight, bias), count)

    def positive(self, x: Tensor, weight: Tensor, bias: Tensor, capacity: int | None) -> Selection:
        pattern, values = self._exact(super().positive(x, weight, bias, capacity), x, weight, bias)
        return pattern.only(values > 0), values[values > 0]
