"""Numba kernels that pick entries from a tile of pre-activations.

They see the floats' bits as signed integers: those of positive floats order as the floats do, and all others are
at most zero. So one code serves float32 and bfloat16, with integer vector instructions.
"""

from typing import Any

import numpy as np

from sae_pipeline.kernels.cpu.scalars import inner, prange, prefetch, serial, threaded
from sae_pipeline.kernels.cpu.sums import dot_rows

_ROWS_PER_TASK = 16
_SPAN = 64


@inner
def _kth_largest(bits: Any, k: int) -> Any:
    """The largest cut that at least k elements reach, or 0. Found bit by bit, with no sort and no branches."""
    cut = np.empty(2, bits.dtype)
    one = 1 << (8 * bits.itemsize - 2)
    cut[0] = 0
    while one:
        cut[1] = cut[0] | one
        trial = cut[1]
        reached = np.int32(0)
        for j in range(len(bits)):
            reached = np.int32(reached + np.int32(bits[j] >= trial))
        cut[0] = trial if reached >= k else cut[0]
        one >>= 1
    return cut[0]


@inner
def _top_of_row(row: Any, lanes: Any, found: Any, found_bits: Any, latents: Any, values: Any) -> None:
    size = len(row)
    width = len(lanes)
    k = len(latents)
    for j in range(width):
        lanes[j] = 0
    for start in range(0, size, width):
        part = row[start : start + width]
        for j in range(len(part)):
            lanes[j] = max(lanes[j], part[j])
    # k lanes reach this cut, so k elements do, and every larger element lies in one of those lanes.
    cut = max(_kth_largest(lanes, k), 1)
    count = 0
    following = np.int64(row.ctypes.data) + row.nbytes
    pace = row.nbytes // width
    for lane in range(width):
        prefetch(following + lane * pace)  # the next row, while this one is searched
        if lanes[lane] >= cut:
            for j in range(lane, size, width):
                found[count] = j
                found_bits[count] = row[j]
                count += row[j] >= cut
    cut = _kth_largest(found_bits[:count], k) if count > k else 0
    ties = k
    taken = 0
    for at in range(count):
        ties -= found_bits[at] > cut
    for at in range(count):
        if found_bits[at] > cut or (found_bits[at] == cut and ties > 0):
            ties -= found_bits[at] == cut
            latents[taken] = found[at]
            values[taken] = found_bits[at]
            taken += 1
    j = 0
    while taken < k:  # too few are positive: fill up with others
        if row[j] <= 0:
            latents[taken] = j
            values[taken] = row[j]
            taken += 1
        j += 1


@threaded
def top_k(tile: Any, latents: Any, values: Any) -> None:
    height, size = tile.shape
    width = max(512, 8 * latents.shape[1], size // 8192 * 256)
    for task in prange(-(-height // _ROWS_PER_TASK)):
        lanes = np.empty(width, tile.dtype)
        found = np.empty(size + 1, np.int32)
        found_bits = np.empty(size + 1, tile.dtype)
        for i in range(task * _ROWS_PER_TASK, min(task * _ROWS_PER_TASK + _ROWS_PER_TASK, height)):
            _top_of_row(tile[i], lanes, found, found_bits, latents[i], values[i])


@inner
def _least(values: Any, count: int) -> int:
    """Its place among the first `count`."""
    place = 0
    least = values[0]
    for at in range(1, count):
        if values[at] < least:
            place = at
            least = values[at]
    return place


@inner
def _exact_row(x: Any, weight: Any, bias: Any, candidates: Any, bounds: Any, taken: Any, exact: Any, k: int) -> None:
    """Leaves the k largest at the front of `taken` and `exact`."""
    high = np.int32(1 << 15)
    low = np.int32(_kth_largest(bounds, k) or -(1 << 15))
    done = np.int64(0)
    for _ in range(2):  # the k highest bounds, then any other that reaches the k-th of their values
        start = done
        for at in range(len(candidates)):
            taken[done] = candidates[at]
            done += (low <= bounds[at]) & (bounds[at] < high)
        dot_rows(x, weight, taken, exact, start, done)
        for at in range(start, done):
            exact[at] += bias[taken[at]]
        for last in range(done - 1, k - 1, -1):
            least = _least(exact, last + 1)
            taken[least] = taken[last]
            exact[least] = exact[last]
        least_bits: Any = np.float32(exact[_least(exact, k)]).view(np.int32)
        done = np.int64(k)
        high = low
        low = np.int32(max(least_bits >> 16, 1))


@threaded
def exact_top_k(x: Any, weight: Any, bias: Any, candidates: Any, bounds: Any, latents: Any, values: Any) -> None:
    """Among each row's candidates, computed in float32. Those whose bfloat16 bound cannot win are passed over."""
    height, k = latents.shape
    count = candidates.shape[1]
    for task in prange(-(-height // _ROWS_PER_TASK)):
        taken = np.empty(count + 1, np.int64)
        exact = np.empty(count, np.float32)
        for i in range(task * _ROWS_PER_TASK, min(task * _ROWS_PER_TASK + _ROWS_PER_TASK, height)):
            _exact_row(x[i], weight, bias, candidates[i], bounds[i], taken, exact, k)
            for j in range(k):
                latents[i, j] = taken[j]
                values[i, j] = exact[j]


@inner
def _count_above(part: Any, cut: Any) -> Any:
    count = np.int32(0)
    for j in range(len(part)):
        count = np.int32(count + np.int32(part[j] > cut))
    return count


@threaded
def count_above(tile: Any, cut: Any, counts: Any) -> None:
    for i in prange(len(tile)):
        counts[i] = _count_above(tile[i], cut)


@threaded
def take_above(tile: Any, cut: Any, offsets: Any, latents: Any, values: Any) -> None:
    for i in prange(len(tile)):
        row = tile[i]
        at = offsets[i]
        for start in range(0, len(row), _SPAN):
            part = row[start : start + _SPAN]
            if _count_above(part, cut):
                for j in range(len(part)):
                    if part[j] > cut:
                        latents[at] = start + j
                        values[at] = part[j]
                        at += 1


@serial
def sort_by_latent(latents: Any, starts: Any, order: Any) -> None:
    """A stable counting sort."""
    for j in range(len(starts)):
        starts[j] = 0
    for latent in latents:
        starts[latent + 1] += 1
    for j in range(1, len(starts)):
        starts[j] += starts[j - 1]
    following = starts[:-1].copy()
    for entry in range(len(latents)):
        order[following[latents[entry]]] = entry
        following[latents[entry]] += 1
