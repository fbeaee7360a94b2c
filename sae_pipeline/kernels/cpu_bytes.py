"""An 8-bit matrix product for AVX2, at about four times the rate of a float32 one.

Libraries widen every pair of byte products to 32 bits, which takes a second multiplication. Here sums stay in 16
bits for a stretch of up to 192 dimensions. They may wrap on the way, but rows are scaled so that, by Cauchy-Schwarz,
the stretch's total fits.
"""

import itertools
import math
import platform
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from sae_pipeline.kernels.cpu_scalars import narrow, prange, threaded

ROWS, LATENTS = 6, 16
"""Of one block of the product: twelve registers of sums, two of weights and two to spare."""
_STRETCH = 192
_LONGEST = np.float32(math.sqrt(32767) - math.sqrt(_STRETCH) / 2)
"""A stretch's norm in steps, leaving room for what rounding adds."""
_SLACK = np.float32(2.5 / math.sqrt(12))
"""Rounding to a step has a deviation of step / √12."""
_PANELS_PER_TASK = 8


def is_supported() -> bool:
    """LLVM would abort on an instruction that its target lacks."""
    for_this_host = numba.config.CPU_NAME is None and numba.config.CPU_FEATURES is None and numba.config.ENABLE_AVX
    return bool(platform.machine() == "x86_64" and for_this_host and binding.get_host_cpu_features().get("avx2"))


class Packed(NamedTuple):
    """A matrix in panels of rows. The last panel is filled up with zeros."""

    words: Any
    """[panels, chunks, words, rows] int32: two bytes from each of the chunk's two stretches."""
    starts: Any
    """[panels, chunks, rows, 2] int16: what cancels the 128 that makes the other matrix unsigned."""
    steps: Any
    norms: Any


def pack_inputs(x: Tensor) -> Packed:
    return _packed(x, ROWS, 127, 128)


def pack_weights(weight: Tensor) -> Packed:
    """In seven bits, since a pair of products saturates at 16."""
    return _packed(weight, LATENTS, 63, 0)


def _packed(matrix: Tensor, rows: int, top: int, zero: int) -> Packed:
    panels, chunks = -(-len(matrix) // rows), -(-matrix.shape[1] // (2 * _STRETCH))
    words = np.empty((panels, chunks, -(-matrix.shape[1] // (4 * chunks)), rows), np.int32)
    packed = Packed(words, np.empty((panels, chunks, rows, 2), np.int16), *np.empty((2, panels * rows), np.float32))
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
                starts[panel, chunk, place, half] = -128 * added
                for j in range(length):
                    halves[chunk, j, 2 * place + half] = pairs[number * length + j]


@intrinsic
def _add_block(context: Any, x_words: Any, words: Any, starts: Any, sums: Any) -> Any:
    """Adds one chunk's dot products to a block of `sums`. In LLVM's own terms, as Numba has no vector types."""
    return numba.void(x_words, words, starts, sums), _generate_block


def _generate_block(target: Any, builder: Any, signature: Any, values: Any) -> None:
    x_words, words, starts, sums = (
        target.make_array(kind)(target, builder, value) for kind, value in zip(signature.args, values, strict=True)
    )
    as_bytes, as_pairs, as_words = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (8, 16, 32))

    def vector(start: Any, number: int, kind: Any) -> Any:
        return cgutils.gep(builder, builder.bitcast(start, kind.as_pointer()), number)

    def multiply_add(name: str, result: Any, a: Any, b: Any) -> Any:
        kind = ir.FunctionType(result, [a.type, b.type])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.avx2.{name}"), [a, b])

    columns = range(LATENTS // 8)
    first = [builder.load(vector(starts.data, column, as_pairs), align=2) for column in columns]
    totals = [[cgutils.alloca_once_value(builder, each) for each in first] for _ in range(ROWS)]
    with cgutils.for_range(builder, builder.extract_value(words.shape, 0)) as loop:
        index = loop.index.type
        x_now = builder.gep(x_words.data, [builder.mul(loop.index, index(ROWS))])
        now = builder.gep(words.data, [builder.mul(loop.index, index(LATENTS))])
        weights = [builder.load(vector(now, column, as_bytes), align=4) for column in columns]
        for row in range(ROWS):
            word = builder.insert_element(as_words(None), builder.load(cgutils.gep(builder, x_now, row)), index(0))
            spread = builder.bitcast(builder.shuffle_vector(word, word, as_words(None)), as_bytes)
            for total, weight in zip(totals[row], weights, strict=True):
                pairs = multiply_add("pmadd.ub.sw", as_pairs, spread, weight)
                builder.store(builder.add(builder.load(total), pairs), total)
    for row, column in itertools.product(range(ROWS), columns):
        place = vector(sums.data, row * _PANELS_PER_TASK * len(columns) + column, as_words)
        widened = multiply_add("pmadd.wd", as_words, builder.load(totals[row][column]), as_pairs([1] * 16))
        builder.store(builder.add(builder.load(place, align=4), widened), place, align=4)


def upper_bounds(x: Packed, weight: Packed, bias: Tensor, tile: Tensor) -> None:
    """Fills the bfloat16 `tile` with x · weightᵀ + bias, raised by a few times its own error."""
    _upper_bounds(tuple(x), tuple(weight), bias.contiguous().numpy(), tile.view(torch.uint16).numpy())


@threaded
def _upper_bounds(x: Any, weight: Any, bias: Any, tile: Any) -> None:
    x_words, _, x_steps, x_norms = x
    words, starts, steps, norms = weight
    width = _PANELS_PER_TASK * LATENTS
    for task in prange(-(-len(bias) // width)):
        sums, own = np.empty(ROWS * width, np.int32), slice(task * width, (task + 1) * width)
        own_steps, own_norms, own_bias = steps[own], norms[own], bias[own]
        for block in range(len(x_words)):
            sums[:] = 0
            for at in range(0, len(own_bias), LATENTS):
                panel = task * _PANELS_PER_TASK + at // LATENTS
                for chunk in range(words.shape[1]):
                    _add_block(x_words[block, chunk], words[panel, chunk], starts[panel, chunk], sums[at:])
            for i in range(block * ROWS, min((block + 1) * ROWS, len(tile))):
                row, target = sums[i % ROWS * width :], tile[i, own]
                step, by_step, by_norm = x_steps[i], _SLACK * x_norms[i], _SLACK * x_steps[i]
                for j in range(len(target)):
                    value = (np.float32(row[j]) * step + by_step) * own_steps[j] + by_norm * own_norms[j]
                    target[j] = narrow(value + own_bias[j], target)
