"""Numba kernels over the rows of weights. Each output row has one thread, so results do not depend on their number."""

from typing import Any

import numpy as np

from sae_pipeline.kernels.cpu.scalars import inner, narrow, prange, threaded, widen

_ROWS_PER_TASK = 16
_ZERO = np.float32(0)
_ONE = np.float32(1)
_TINY = np.float32(1e-30)
"""Moments below this become 0: those of unused latents would decay into denormals, which some processors crawl on."""


@inner
def _add_rows(total: Any, matrix: Any, indexes: Any, values: Any, start: int, end: int) -> None:
    """Four rows at a time, which reads and writes `total` a quarter as often and overlaps their cache misses.

    Zeros are passed over: most of JumpReLU's entries lie just under their threshold.
    """
    first = second = third = found = 0
    for at in range(start, end):
        if values[at] == 0:
            continue
        if found < 3:
            first, second, third, found = at, first, second, found + 1
            continue
        a = matrix[indexes[first]]
        b = matrix[indexes[second]]
        c = matrix[indexes[third]]
        d = matrix[indexes[at]]
        p = values[first]
        q = values[second]
        r = values[third]
        s = values[at]
        found = 0
        for j in range(len(total)):
            total[j] += p * widen(a[j]) + q * widen(b[j]) + r * widen(c[j]) + s * widen(d[j])
    for _ in range(found):
        a = matrix[indexes[first]]
        p = values[first]
        first = second
        second = third
        for j in range(len(total)):
            total[j] += p * widen(a[j])


@inner
def dot_rows(vector: Any, matrix: Any, indexes: Any, dots: Any, start: int, end: int) -> None:
    at = start
    while at + 4 <= end:
        a = matrix[indexes[at]]
        b = matrix[indexes[at + 1]]
        c = matrix[indexes[at + 2]]
        d = matrix[indexes[at + 3]]
        p = q = r = s = _ZERO
        for j in range(len(vector)):
            p += vector[j] * widen(a[j])
            q += vector[j] * widen(b[j])
            r += vector[j] * widen(c[j])
            s += vector[j] * widen(d[j])
        dots[at] = p
        dots[at + 1] = q
        dots[at + 2] = r
        dots[at + 3] = s
        at += 4
    while at < end:
        dots[at] = _dot(vector, matrix[indexes[at]])
        at += 1


@inner
def _dot(a: Any, b: Any) -> Any:
    total = _ZERO
    for j in range(len(a)):
        total += a[j] * widen(b[j])
    return total


@inner
def _store(target: Any, source: Any) -> None:
    for j in range(len(source)):
        target[j] = narrow(source[j], target)


@threaded
def weighted_sums(offsets: Any, indexes: Any, values: Any, matrix: Any, out: Any) -> None:
    for i in prange(len(out)):
        total = out[i]
        for j in range(len(total)):
            total[j] = 0
        _add_rows(total, matrix, indexes, values, offsets[i], offsets[i + 1])


@threaded
def code_gradients(offsets: Any, latents: Any, matrix: Any, weight: Any, dots: Any) -> None:
    for i in prange(len(matrix)):
        dot_rows(matrix[i], weight, latents, dots, offsets[i], offsets[i + 1])


@threaded
def residuals(
    offsets: Any, latents: Any, values: Any, weight: Any, bias: Any, target: Any, out: Any, errors: Any, dots: Any
) -> None:
    """Takes the code gradients while the row's decoder vectors are still in cache."""
    height, width = target.shape
    for task in prange(-(-height // _ROWS_PER_TASK)):
        total = np.empty(width, np.float32)
        for i in range(task * _ROWS_PER_TASK, min(task * _ROWS_PER_TASK + _ROWS_PER_TASK, height)):
            wanted = target[i]
            for j in range(width):
                total[j] = bias[j] - wanted[j]
            _add_rows(total, weight, latents, values, offsets[i], offsets[i + 1])
            dot_rows(total, weight, latents, dots, offsets[i], offsets[i + 1])
            errors[i] = _dot(total, total)
            _store(out[i], total)


@inner
def _adam_row(grad: Any, weight: Any, mean: Any, square: Any, unit: bool, step: Any) -> None:
    rate = step[0]
    beta1 = step[1]
    beta2 = step[2]
    epsilon = step[3]
    along = _dot(grad, weight) if unit else _ZERO
    length = _ZERO
    for j in range(len(grad)):
        g = grad[j] - along * weight[j]
        m = beta1 * mean[j] + (_ONE - beta1) * g
        v = beta2 * square[j] + (_ONE - beta2) * g * g
        w = weight[j] - rate * m / (np.sqrt(v) + epsilon)
        mean[j] = _ZERO if abs(m) < _TINY else m
        square[j] = _ZERO if v < _TINY else v
        weight[j] = w
        length += w * w
    if unit:
        scale = _ONE / max(np.sqrt(length), np.float32(1e-12))
        for j in range(len(grad)):
            weight[j] *= scale


@threaded
def adam(
    starts: Any,
    rows: Any,
    values: Any,
    matrix: Any,
    dense: Any,
    slots: Any,
    state: Any,
    low: Any,
    unit: bool,
    step: Any,
) -> None:
    """Forms each row's gradient, updates and renormalizes the row while it is in cache, and never stores the gradient.

    Row i also gets dense[slots[i]] where that slot is not negative.
    """
    weight, mean, square = state
    height, width = weight.shape
    tasks = -(-height // _ROWS_PER_TASK)
    for task in prange(tasks):
        grad = np.empty(width, np.float32)
        for i in range(task * _ROWS_PER_TASK, min(task * _ROWS_PER_TASK + _ROWS_PER_TASK, height)):
            for j in range(width):
                grad[j] = 0
            if slots[i] >= 0:
                _store(grad, dense[slots[i]])
            _add_rows(grad, matrix, rows, values, starts[i], starts[i + 1])
            _adam_row(grad, weight[i], mean[i], square[i], unit, step)
            if len(low):
                _store(low[i], weight[i])
