"""An 8-bit matrix product for x86, at three to four times the rate of a float32 one.

Without VNNI, libraries widen every pair of byte products to 32 bits, which takes a second multiplication. Here sums
stay in 16 bits for a stretch of up to 192 dimensions. They may wrap on the way, but rows are scaled so that, by
Cauchy-Schwarz, the stretch's total fits.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.kernels.cpu.blocks import Instructions, write_block
from sae_pipeline.kernels.cpu.scalars import inner, prange, threaded

_STRETCH = 192
_LONGEST = np.float32(math.sqrt(32767) - math.sqrt(_STRETCH) / 2)
"""A stretch's norm in steps, leaving room for what rounding adds."""
_SLACK = np.float32(2.5 / math.sqrt(12))
"""Rounding to a step has a deviation of step / √12."""


class Packed(NamedTuple):
    """A matrix in panels of rows. The last panel is filled up with zeros."""

    words: Any
    """[panels, chunks, words, rows] int32: two bytes from each of the chunk's two stretches."""
    starts: Any
    """[panels, chunks, rows, a word's sums]: what cancels the 128 that makes the other matrix unsigned."""
    terms: Any
    """[panels, 3, rows]: each row's step, and what else `write_block` scales its sums with."""

    @property
    def height(self) -> int:
        return int(self.words.shape[0] * self.words.shape[3])

    def rows(self, start: int, count: int) -> "Packed":
        """Both are multiples of a panel's rows."""
        panels = slice(start // self.words.shape[3], (start + count) // self.words.shape[3])
        return Packed(*(part[panels] for part in self))


def pack_inputs(x: Tensor, instructions: Instructions) -> Packed:
    packed = _packed(x, instructions.rows, np.int32, 127, 128)
    steps = packed.terms[:, 0]
    norms = packed.terms[:, 1]
    # Each side's rounding error is its step times the other side's norm.
    packed.terms[:, 1] = _SLACK * norms
    packed.terms[:, 2] = _SLACK * steps
    return packed


def pack_weights(weight: Tensor, bias: Tensor, instructions: Instructions) -> Packed:
    """In seven bits, since a pair of products saturates at 16. The filling's bounds are -inf."""
    packed = _packed(weight, instructions.latents, instructions.sums, 63, 0)
    filled = np.pad(bias.numpy(), (0, packed.height - len(bias)), constant_values=-np.inf)
    packed.terms[:, 2] = filled.reshape(-1, instructions.latents)
    return packed


def _packed(matrix: Tensor, rows: int, sums: Any, top: int, zero: int) -> Packed:
    """With steps and norms as the first two terms."""
    panels = -(-len(matrix) // rows)
    chunks = -(-matrix.shape[1] // (2 * _STRETCH))
    length = -(-matrix.shape[1] // (4 * chunks))
    words = torch.empty((panels, chunks, length, rows), dtype=torch.int32).numpy()  # torch aligns to cache lines
    starts = np.zeros((panels, chunks, rows, 2), np.int32)
    terms = np.empty((panels, 3, rows), np.float32)
    _pack(matrix.contiguous().numpy(), np.float32(top), np.int32(zero), words.view(np.uint16), starts, terms)
    whole = np.dtype(sums).itemsize == 4
    return Packed(words, (starts[..., :1] + starts[..., 1:] if whole else starts).astype(sums), terms)


@inner
def _step_and_norm(padded: Any, stretches: int, top: Any) -> Any:
    largest = np.int32(1 << 24)
    longest = np.float32(0)
    total = np.float32(0)
    size = len(padded) // stretches
    for j in range(len(padded)):
        bits = np.float32(padded[j]).view(np.int32)
        largest = max(largest, np.int32(bits & 0x7FFFFFFF))  # on the bits, which vectorizes
    for number in range(stretches):
        stretch = padded[number * size :]
        square = np.float32(0)
        for j in range(size):
            square += stretch[j] * stretch[j]
        longest = max(longest, square)
        total = total + square
    return max(np.int32(largest).view(np.float32) / top, np.sqrt(longest) / _LONGEST), np.sqrt(total)


@inner
def _pack_panel(matrix: Any, first: int, top: Any, zero: Any, halves: Any, starts: Any, terms: Any) -> None:
    chunks, length, _ = halves.shape
    rows = terms.shape[1]
    padded = np.empty(4 * chunks * length, np.float32)
    levels = np.empty(2 * length, np.uint8)
    for j in range(len(padded)):
        padded[j] = 0
    for place in range(rows):
        row = matrix[min(first + place, len(matrix) - 1)]
        kept = np.float32(first + place < len(matrix))
        for j in range(len(row)):
            padded[j] = row[j] * kept
        terms[0, place], terms[1, place] = _step_and_norm(padded, 2 * chunks, top)
        scale = np.float32(1) / terms[0, place]
        for number in range(2 * chunks):
            stretch = padded[2 * length * number :]
            added = np.int32(0)
            chunk = number // 2
            half = number % 2
            for j in range(len(levels)):
                level = np.int32(np.rint(stretch[j] * scale))
                levels[j] = level + zero
                added = np.int32(added + level)
            starts[chunk, place, half] = -128 * added
            for j in range(length):
                halves[chunk, j, 2 * place + half] = levels[2 * j] | levels[2 * j + 1] << 8


@threaded
def _pack(matrix: Any, top: Any, zero: Any, halves: Any, starts: Any, terms: Any) -> None:
    for panel in prange(len(halves)):
        _pack_panel(matrix, np.int64(panel) * terms.shape[2], top, zero, halves[panel], starts[panel], terms[panel])


def upper_bounds(x: Packed, weight: Packed, instructions: Instructions, tile: Tensor) -> Tensor:
    """x · weightᵀ + bias, raised by a few times its own error, in the first rows of the bfloat16 `tile`."""
    out = tile[: x.height]
    assert out.shape == (x.height, weight.height)
    _upper_bounds(tuple(x), tuple(weight), instructions.panels_per_task, out.view(torch.uint16).numpy())
    return out


@threaded
def _upper_bounds(x: Any, weight: Any, per_task: int, tile: Any) -> None:
    x_words, _, x_terms = x
    words, starts, terms = weight
    rows = x_words.shape[3]
    latents = words.shape[3]
    for task in prange(-(-len(words) // per_task)):
        for block in range(len(x_words)):
            for panel in range(task * per_task, min((task + 1) * per_task, len(words))):
                out = tile[block * rows :, panel * latents :]
                write_block(x_words[block], x_terms[block], words[panel], starts[panel], terms[panel], out)
