"""An 8-bit matrix product for x86, at about four times the rate of a float32 one.

Without VNNI, libraries widen every pair of byte products to 32 bits, which takes a second multiplication. Here sums
stay in 16 bits for a stretch of up to 192 dimensions. They may wrap on the way, but rows are scaled so that, by
Cauchy-Schwarz, the stretch's total fits.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sae_pipeline.kernels.cpu_blocks import ROWS, TASK_LATENTS, Instructions, add_block
from sae_pipeline.kernels.cpu_scalars import narrow, prange, threaded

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
    steps: Any
    norms: Any


def pack_inputs(x: Tensor) -> Packed:
    return _packed(x, ROWS, np.int32, 127, 128)


def pack_weights(weight: Tensor, instructions: Instructions) -> Packed:
    """In seven bits, since a pair of products saturates at 16."""
    return _packed(weight, instructions.latents, instructions.sums, 63, 0)


def _packed(matrix: Tensor, rows: int, sums: Any, top: int, zero: int) -> Packed:
    panels, chunks = -(-len(matrix) // rows), -(-matrix.shape[1] // (2 * _STRETCH))
    length = -(-matrix.shape[1] // (4 * chunks))
    words = torch.empty((panels, chunks, length, rows), dtype=torch.int32).numpy()  # torch aligns to cache lines
    packed = Packed(
        words, np.zeros((panels, chunks, rows, 1), np.int32).view(sums), *np.empty((2, panels * rows), np.float32)
    )
    _pack(matrix.contiguous().numpy(), np.float32(top), np.int32(zero), *packed)
    return packed


@threaded
def _pack(matrix: Any, top: Any, zero: Any, words: Any, starts: Any, steps: Any, norms: Any) -> None:
    panels, chunks, length, rows = words.shape
    for panel in prange(panels):
        padded, row_bytes = np.zeros(4 * chunks * length, np.float32), np.empty(4 * chunks * length, np.uint8)
        stretches, bits = padded.reshape((2 * chunks, 2 * length)), padded.view(np.int32)
        pairs, halves = row_bytes.view(np.uint16), words[panel].view(np.uint16)
        for place in range(rows):
            i = panel * rows + place
            row, kept = matrix[min(i, len(matrix) - 1)], np.float32(i < len(matrix))
            for j in range(len(row)):
                padded[j] = row[j] * kept
            largest, longest, total = np.int32(1 << 24), np.float32(0), np.float32(0)
            for j in range(len(bits)):
                largest = max(largest, np.int32(bits[j] & 0x7FFFFFFF))  # on the bits, which vectorizes
            for number in range(2 * chunks):
                stretch, square = stretches[number], np.float32(0)
                for j in range(len(stretch)):
                    square += stretch[j] * stretch[j]
                longest, total = max(longest, square), total + square
            steps[i] = max(np.int32(largest).view(np.float32) / top, np.sqrt(longest) / _LONGEST)
            norms[i], scale = np.sqrt(total), np.float32(1) / steps[i]
            for number in range(2 * chunks):
                stretch, target, added = stretches[number], row_bytes[2 * length * number :], np.int32(0)
                for j in range(len(stretch)):
                    level = np.int32(np.rint(stretch[j] * scale))
                    target[j], added = level + zero, np.int32(added + level)
                chunk, half = number // 2, number % 2
                starts[panel, chunk, place, half % starts.shape[3]] -= 128 * added
                for j in range(length):
                    halves[chunk, j, 2 * place + half] = pairs[number * length + j]


def upper_bounds(x: Packed, weight: Packed, bias: Tensor, tile: Tensor) -> None:
    """Fills the bfloat16 `tile` with x · weightᵀ + bias, raised by a few times its own error."""
    _upper_bounds(tuple(x), tuple(weight), bias.contiguous().numpy(), tile.view(torch.uint16).numpy())


@threaded
def _upper_bounds(x: Any, weight: Any, bias: Any, tile: Any) -> None:
    x_words, _, x_steps, x_norms = x
    words, starts, steps, norms = weight
    width, latents = TASK_LATENTS, words.shape[3]
    for task in prange(-(-len(bias) // width)):
        sums, own = np.empty(ROWS * width, np.int32), slice(task * width, (task + 1) * width)
        own_steps, own_norms, own_bias = steps[own], norms[own], bias[own]
        for block in range(len(x_words)):
            sums[:] = 0
            for at in range(0, len(own_bias), latents):
                panel = (task * width + at) // latents
                for chunk in range(words.shape[1]):
                    add_block(x_words[block, chunk], words[panel, chunk], starts[panel, chunk], sums[at:])
            for i in range(block * ROWS, min((block + 1) * ROWS, len(tile))):
                row, target = sums[i % ROWS * width :], tile[i, own]
                step, by_step, by_norm = x_steps[i], _SLACK * x_norms[i], _SLACK * x_steps[i]
                for j in range(len(target)):
                    value = (np.float32(row[j]) * step + by_step) * own_steps[j] + by_norm * own_norms[j]
                    target[j] = narrow(value + own_bias[j], target)
