"""The CPU back end: MKL or oneDNN for the product, and Numba for the rest."""

from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from sae_pipeline.kernels.cpu import gelu, selection, sums
from sae_pipeline.kernels.linear import onednn_linear, onednn_types
from sae_pipeline.kernels.pattern import AdamState, Gradient, Outer, Pattern
from sae_pipeline.kernels.portable import Portable, Selection

_TILE_BYTES = 24 << 20
_SAMPLE_ROWS = 64
_BITS = {torch.float32: torch.int32, torch.bfloat16: torch.int16}


def _floats(tensor: Tensor) -> Any:
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _bits(tensor: Tensor) -> Any:
    return tensor.view(_BITS[tensor.dtype]).numpy()


class Cpu(Portable):
    name = "numba"

    def __init__(self) -> None:
        threads = torch.get_num_threads()
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # the two may share one OpenMP runtime

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if x.dtype in onednn_types() and x.numel():
            return onednn_linear(x, weight, None if bias is None else bias.to(x.dtype))
        return super().product(x, weight, bias)

    def gelu(self, x: Tensor) -> Tensor:
        return gelu.gelu(x)

    def kth_largest(self, pre: Tensor, k: int) -> Tensor:
        values = pre.new_empty((len(pre), k))
        selection.top_k(_bits(pre.contiguous()), np.empty(values.shape, np.int64), _bits(values))
        return values.amin(1, keepdim=True)

    def _tiles(self, x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[tuple[int, Tensor]]:
        """The product in bands of rows, each used up before the next, so that the whole never goes to memory."""
        height = max(256, _TILE_BYTES // (len(weight) * x.element_size()) // 64 * 64)
        tile = None
        for start in range(0, len(x), height):
            band = x[start : start + height]
            if tile is None or x.dtype == torch.float32:
                tile = self.product(band, weight, bias)
            else:  # a new tile's page faults would take a tenth of a step
                tile = torch.addmm(bias.to(x.dtype), band, weight.T, out=tile[: len(band)])
            yield start, tile

    def _top_of_tiles(
        self, x: Tensor, weight: Tensor, bias: Tensor, k: int, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """[rows, k] latents, and their values in the tiles' `dtype`."""
        latents = torch.empty((len(x), k), dtype=torch.int64)
        values = torch.empty((len(x), k), dtype=dtype)
        for start, tile in self._tiles(x, weight, bias):
            rows = slice(start, start + len(tile))
            selection.top_k(_bits(tile), latents[rows].numpy(), _bits(values[rows]))
        return latents, values

    def top_k(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Selection:
        latents, values = self._top_of_tiles(x, weight, bias, k, x.dtype)
        return Pattern.of_grid(latents, len(weight)), values.flatten().float()

    def _above(self, x: Tensor, weight: Tensor, bias: Tensor, wanted_per_row: float | None) -> Selection:
        """Entries above zero, or above a cut that the first rows suggest will leave that many per row."""
        counts = torch.empty(len(x), dtype=torch.int64)
        latents = []
        values = []
        cut = None
        for start, tile in self._tiles(x, weight, bias):
            bits = _bits(tile)
            cut = _estimate_cut(bits, wanted_per_row) if cut is None else cut
            own = counts[start : start + len(tile)].numpy()
            selection.count_above(bits, cut, own)
            latents.append(torch.empty(own.sum(), dtype=torch.int64))
            values.append(tile.new_empty(own.sum()))
            selection.take_above(bits, cut, own.cumsum() - own, latents[-1].numpy(), _bits(values[-1]))
        offsets = torch.cat([counts.new_zeros(1), counts.cumsum(0)])
        return Pattern(offsets, torch.repeat_interleave(counts), torch.cat(latents), len(weight)), torch.cat(
            values
        ).float()

    def positive(self, x: Tensor, weight: Tensor, bias: Tensor, capacity: int | None) -> Selection:
        return self._above(x, weight, bias, None)

    def batch_top_k(self, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Selection:
        for margin in (2, 16, None):
            pattern, values = self._above(x, weight, bias, margin and margin * count / len(x))
            if len(values) >= count:
                break
        return keep_largest((pattern, values), count)

    def by_latent(self, pattern: Pattern) -> tuple[Tensor, Tensor]:
        if pattern.by_latent is None:
            pattern.by_latent = pattern.latents.new_empty(pattern.size + 1), torch.empty_like(pattern.latents)
            selection.sort_by_latent(_floats(pattern.latents), *(part.numpy() for part in pattern.by_latent))
        return pattern.by_latent

    def decode(self, pattern: Pattern, values: Tensor, weight: Tensor) -> Tensor:
        out = torch.empty((pattern.height, weight.shape[1]))
        sums.weighted_sums(*map(_floats, (pattern.offsets, pattern.latents, values, weight, out)))
        return out

    def code_gradients(self, pattern: Pattern, matrix: Tensor, weight: Tensor) -> Tensor:
        dots = torch.empty(len(pattern.latents))
        sums.code_gradients(*map(_floats, (pattern.offsets, pattern.latents, matrix.float(), weight, dots)))
        return dots

    def residuals(
        self, pattern: Pattern, values: Tensor, weight: Tensor, bias: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        results = weight.new_empty(target.shape), torch.empty(len(target)), torch.empty(len(values))
        sums.residuals(*map(_floats, (pattern.offsets, pattern.latents, values, weight, bias, target, *results)))
        return results

    def _sorted(self, outer: Outer) -> tuple[Any, ...]:
        starts, order = self.by_latent(outer.pattern)
        parts = (_floats(outer.pattern.rows)[order.numpy()], _floats(outer.values)[order.numpy()])
        return starts.numpy(), *parts, _floats(outer.matrix)

    def weight_gradients(self, outer: Outer) -> Tensor:
        out = torch.empty((outer.pattern.size, outer.matrix.shape[1]))
        sums.weighted_sums(*self._sorted(outer), out.numpy())
        return out

    def adam(self, state: AdamState, gradient: Gradient, step: Tensor) -> None:
        height, width = state.weight.shape
        outer, dense, dense_rows = gradient
        if state.low is None:
            low = np.empty((0, width), np.uint16)
        else:
            low = _floats(state.low)
        no_rows = np.empty((0, width), np.float32 if state.low is None else np.uint16)  # as an outer's: one compiling
        nothing = np.zeros(height + 1, np.int64), np.empty(0, np.int64), np.empty(0, np.float32), no_rows
        slots = np.full(height, -1)
        if dense is not None:
            slots[slice(None) if dense_rows is None else dense_rows.numpy()] = np.arange(len(dense))
        sums.adam(
            *(nothing if outer is None else self._sorted(outer)),
            np.empty((0, width), np.float32) if dense is None else _floats(dense),
            slots,
            tuple(map(_floats, state[:3])),
            low,
            state.unit_rows,
            step.numpy(),
        )


def keep_largest(selected: Selection, count: int) -> Selection:
    """Of equal values, the first."""
    pattern, values = selected
    if len(values) <= count:
        return selected
    found = values.numpy()
    cut = np.partition(found, -count)[-count]
    keep = found > cut
    keep[np.flatnonzero(found == cut)[: count - keep.sum()]] = True
    kept = torch.from_numpy(np.flatnonzero(keep))
    return pattern.only(kept), values[kept]


def _estimate_cut(bits: Any, wanted_per_row: float | None) -> Any:
    sample = bits[:: max(1, len(bits) // _SAMPLE_ROWS)]
    if wanted_per_row is None or 4 * wanted_per_row >= bits.shape[1]:
        return bits.dtype.type(0)
    shape = (len(sample), int(4 * wanted_per_row) + 1)
    values = np.empty(shape, bits.dtype)
    selection.top_k(np.ascontiguousarray(sample), np.empty(shape, np.int64), values)
    rank = max(1, int(wanted_per_row * len(sample)))
    return bits.dtype.type(max(int(np.partition(values.ravel(), -rank)[-rank]) - 1, 0))
