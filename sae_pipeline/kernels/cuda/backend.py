"""The CUDA back end. Nothing here makes the host wait for the device."""

from contextlib import AbstractContextManager, nullcontext

import torch
import triton
from torch import Tensor

from sae_pipeline.kernels.cuda import triton_kernels
from sae_pipeline.kernels.pattern import AdamState, Gradient, Outer, Pattern
from sae_pipeline.kernels.portable import Portable


class Cuda(Portable):
    name = "triton"

    def latent_sums(self, pattern: Pattern, values: Tensor) -> Tensor:
        """By segments, since `index_add_` uses atomics, whose order varies."""
        starts, order = self.by_latent(pattern)
        return torch.segment_reduce(values[order], "sum", offsets=starts, unsafe=True, initial=0)

    def decode(self, pattern: Pattern, values: Tensor, weight: Tensor) -> Tensor:
        return _weighted_sums(pattern.offsets, None, pattern.latents, values, weight)

    def weight_gradients(self, outer: Outer) -> Tensor:
        return _weighted_sums(*self.by_latent(outer.pattern), outer.pattern.rows, outer.values, outer.matrix)

    def code_gradients(self, pattern: Pattern, matrix: Tensor, weight: Tensor) -> Tensor:
        count = len(pattern.latents)
        dots = torch.empty(count, device=weight.device)
        tensors = (each.contiguous() for each in (pattern.rows, pattern.latents, matrix, weight, dots))
        if count:
            with _launching_beside(weight):
                triton_kernels.code_gradients[(triton.cdiv(count, 16),)](*tensors, count, weight.shape[1], 16, 256)
        return dots

    def adam(self, state: AdamState, gradient: Gradient, step: Tensor) -> None:
        height, width = state.weight.shape
        columns = triton.next_power_of_2(width) if state.unit_rows else 1024
        with _launching_beside(state.weight):
            triton_kernels.adam[(height, triton.cdiv(width, columns))](
                self.formed(gradient, state.weight).contiguous(),
                *state[:3],
                state.weight if state.low is None else state.low,
                width,
                step,
                state.unit_rows,
                state.low is not None,
                columns,
                num_warps=min(max(columns // 256, 1), 16),
            )


def _launching_beside(tensor: Tensor) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, whichever its tensors are on. Its interpreter takes those of the CPU."""
    if tensor.is_cuda:
        return torch.cuda.device(tensor.device)
    return nullcontext()


def _weighted_sums(offsets: Tensor, order: Tensor | None, indexes: Tensor, values: Tensor, matrix: Tensor) -> Tensor:
    height = len(offsets) - 1
    width = matrix.shape[1]
    if not len(values):
        return torch.zeros((height, width), device=matrix.device)
    out = torch.empty((height, width), device=matrix.device)
    tensors = (
        each.contiguous() for each in (offsets, offsets if order is None else order, indexes, values, matrix, out)
    )
    with _launching_beside(matrix):
        triton_kernels.weighted_sums[(height, triton.cdiv(width, 256))](
            *tensors, width, order is not None, 16, 256, num_warps=2
        )
    return out
