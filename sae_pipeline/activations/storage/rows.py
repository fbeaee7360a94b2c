"""Rows as they are stored. NumPy has no bfloat16, so its bits are stored as uint16."""

import io
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sae_pipeline.errors import DataError

if TYPE_CHECKING:
    from torch import Tensor

STORED_AS = {"float16": "<f2", "bfloat16": "<u2", "float32": "<f4", "float64": "<f8"}
_INFINITY_BITS = {"<f2": 0x7C00, "<u2": 0x7F80, "<f4": 0x7F80 << 16, "<f8": 0x7FF << 52}


class RangeError(DataError):
    """Sound rows that their stored type cannot hold."""

    def __init__(self, where_from: str, message: str) -> None:
        super().__init__(message)
        self.where_from = where_from


class Rows(NamedTuple):
    values: NDArray[Any]
    """[n, width]"""
    where: NDArray[np.int32]
    """[n, 3]: the item within the unit, the position, and the timestep or -1."""


def to_storage(values: "Tensor", dtype: str, where_from: str) -> NDArray[Any]:
    import torch

    if values.numel():
        check_range(torch.stack((values if values.itemsize > 1 else values.float()).aminmax()), dtype, where_from)
    return as_stored(values.to("cpu", getattr(torch, dtype)).contiguous())


def check_range(extremes: "Tensor", dtype: str, where_from: str) -> None:
    """Of values that are to be stored as `dtype`."""
    import torch

    if not extremes.isfinite().all():
        raise DataError(f"{where_from} holds non-finite values (NaN or inf). Fix what computed them.")
    if not extremes.to(getattr(torch, dtype)).isfinite().all():
        raise RangeError(
            where_from,
            f"{where_from} reaches {float(extremes.abs().max()):.3g}, which is past the range of {dtype}. "
            "Set `dtype: bfloat16` or `dtype: float32`.",
        )


def as_stored(values: "Tensor") -> NDArray[Any]:
    """The same memory."""
    import torch

    return (values.view(torch.uint16) if values.dtype == torch.bfloat16 else values).numpy()


def are_finite(stored: NDArray[Any]) -> bool:
    """From the bits, since NumPy is slow at float16. Infinities and NaNs have the largest of either sign."""
    size = stored.itemsize
    infinity = _INFINITY_BITS[stored.dtype.str]
    positive = stored.view(f"i{size}").max(initial=0)
    negative = stored.view(f"u{size}").max(initial=0)
    return bool(positive < infinity and negative < infinity | 1 << 8 * size - 1)


def is_finite(rows: "Tensor") -> bool:
    # A sum is the quickest look at every value, but may overflow by itself.
    return bool(rows.sum(-1).isfinite().all()) or all(map(math.isfinite, rows.aminmax()))


def check_finite(rows: "Tensor", where_from: str) -> None:
    if not is_finite(rows):
        raise DataError(f"{where_from} gives values that are not finite (NaN or inf). Check the model.")


def to_tensor(values: NDArray[Any]) -> "Tensor":
    """In its stored precision, sharing memory where that is writable."""
    import torch

    tensor = torch.from_numpy(values if values.flags.writeable else values.copy())
    if values.dtype != np.uint16:
        return tensor
    return tensor.view(torch.bfloat16)


def to_float32(values: NDArray[Any]) -> NDArray[np.float32]:
    """Without torch, which takes longer to import than small shards take to convert."""
    if values.dtype == np.uint16:
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def npy_header(shape: tuple[int, ...], dtype: Any) -> bytes:
    """Its length does not depend on the first dimension, so it can be rewritten when that is known."""
    stream = io.BytesIO()
    npy.write_array_header_1_0(stream, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return stream.getvalue()


def read_npy_header(stream: Any) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether it is in Fortran order, and the dtype. Leaves the stream at the data."""
    major, _ = npy.read_magic(stream)
    return (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(stream)
