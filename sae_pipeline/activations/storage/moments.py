"""Per-dimension mean and variance in float64, in one pass that can be merged."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from sae_pipeline.kernels.compiling import compiled


@dataclass
class Moments:
    count: float
    mean: NDArray[np.float64]
    variance: NDArray[np.float64]

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """Of finite, stored rows. Sums are taken around the first row, so a large mean costs no precision."""
        shift, sums, squares = np.zeros((3, values.shape[1]))
        rows = values.view(np.uint16) if values.itemsize == 2 else values
        add = {"float16": _add_float16, "uint16": _add_bfloat16}.get(values.dtype.name, _add_floats)
        rows = np.asarray(rows).view()
        rows.flags.writeable = False  # one compiled version serves mapped and loaded rows
        add(rows[:1], np.zeros_like(shift), shift, np.zeros_like(shift))
        add(rows, shift, sums, squares)
        mean = sums / len(values)
        return cls(len(values), shift + mean, np.maximum(squares / len(values) - mean**2, 0))

    @classmethod
    def merge(cls, parts: Iterable["Moments"]) -> Self:
        total = cls(0, np.zeros(1), np.zeros(1))
        for part in parts:
            share = part.count / (total.count + part.count)
            step = part.mean - total.mean
            variance = (1 - share) * total.variance + share * part.variance + share * (1 - share) * step**2
            total = cls(total.count + part.count, total.mean + share * step, variance)
        return total

    def to_array(self) -> NDArray[np.float64]:
        """[3, width]: mean, variance, count."""
        return np.stack([self.mean, self.variance, np.full_like(self.mean, self.count)])

    @classmethod
    def from_array(cls, array: NDArray[np.float64]) -> Self:
        return cls(float(array[2, 0]), array[0], array[1])


@compiled(nogil=True)
def _add_floats(rows: Any, shift: Any, sums: Any, squares: Any) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            value = rows[i, j] - shift[j]
            sums[j] += value
            squares[j] += value * value


@compiled(nogil=True)
def _add_bfloat16(rows: Any, shift: Any, sums: Any, squares: Any) -> None:
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            value = np.uint32(rows[i, j] << 16).view(np.float32) - shift[j]
            sums[j] += value
            squares[j] += value * value


@compiled(nogil=True)
def _add_float16(rows: Any, shift: Any, sums: Any, squares: Any) -> None:
    """Numba has no float16: move the bits into a float32's places, and correct the exponent's bias."""
    for i in range(rows.shape[0]):
        for j in range(rows.shape[1]):
            bits = np.uint32(np.int32(np.int16(rows[i, j]) << 13) & 0x8FFFE000)
            value = np.float64(bits.view(np.float32)) * 2.0**112 - shift[j]
            sums[j] += value
            squares[j] += value * value
