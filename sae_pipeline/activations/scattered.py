"""Copying rows from scattered addresses. A gather waits on memory, so it prefetches and uses several threads."""

import itertools
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from sae_pipeline.kernels.cpu_scalars import prefetch

_MOST_THREADS = 4
_BYTES_PER_THREAD = 1 << 20
_ROWS_AHEAD, _BYTES_AHEAD, _CACHE_LINE = 4, 256, 64
"""The start of a row is enough: the processor then follows on by itself."""
_BYTES, _INT = ir.IntType(8).as_pointer(), ir.IntType(32)


def copying_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS)


def in_parts(helpers: Executor, fill: Callable[[Any, Any], Any], places: NDArray[np.int64], out: NDArray[Any]) -> None:
    """`fill(places, out)`, with the rows shared between this thread and the helpers."""
    count = max(min(copying_threads(), out.nbytes // _BYTES_PER_THREAD), 1)
    own, *others = itertools.starmap(slice, itertools.pairwise(len(out) * n // count for n in range(count + 1)))
    helping = [helpers.submit(fill, places[part], out[part]) for part in others]
    try:
        fill(places[own], out[own])
    finally:
        for each in helping:
            each.result()


def addresses_of(rows: NDArray[Any]) -> NDArray[np.int64]:
    return np.asarray(rows.ctypes.data + rows.strides[0] * np.arange(len(rows)))


@intrinsic
def _copy_bytes(context: Any, to: Any, source: Any, size: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(each, _BYTES) for each in values[:2]), values[2], 1)

    return numba.void(to, source, size), generate


@intrinsic
def _stream_line(context: Any, to: Any, source: Any) -> Any:
    """Writes a whole cache line past the cache, which saves reading it first."""

    def generate(target: Any, builder: Any, signature: Any, values: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _CACHE_LINE // 8).as_pointer()
        to, source = (builder.inttoptr(each, line) for each in values)
        store = builder.store(builder.load(source, align=1), to, align=_CACHE_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([_INT(1)]))

    return numba.void(to, source), generate


@intrinsic
def _finish_writes(context: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


@numba.njit(cache=True, nogil=True)
def copy_rows(addresses: Any, out: Any) -> None:
    """Fills each row of the contiguous bytes `out` from its address. The caller keeps that memory alive."""
    (height, size), start = out.shape, np.int64(out.ctypes.data)
    in_lines = (start | size) % _CACHE_LINE == 0
    for i in range(height):
        for at in range(0, _BYTES_AHEAD, _CACHE_LINE):
            prefetch(addresses[min(i + _ROWS_AHEAD, height - 1)] + at)
        if in_lines:
            for at in range(0, size, _CACHE_LINE):
                _stream_line(start + i * size + at, addresses[i] + at)
        else:
            _copy_bytes(start + i * size, addresses[i], size)
    _finish_writes()
