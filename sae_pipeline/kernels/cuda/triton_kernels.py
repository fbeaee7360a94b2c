"""Triton kernels. Each output element has one program and there are no atomics, so results are deterministic."""

import triton
import triton.language as tl


@triton.jit
def weighted_sums(  # type: ignore[no-untyped-def]
    offsets,
    order,
    indexes,
    values,
    matrix,
    out,
    width,
    REORDER: tl.constexpr,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """out[i] = the sum of value · matrix[index] over i's entries: decoding, or with `order` weight gradients."""
    i = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, end = tl.load(offsets + i), tl.load(offsets + i + 1)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    while at < end:
        entries = at + tl.arange(0, ENTRIES)
        live = entries < end
        if REORDER:
            entries = tl.load(order + entries, live, 0)
        value, index = tl.load(values + entries, live, 0.0), tl.load(indexes + entries, live, 0)
        wanted = (value != 0)[:, None] & (columns < width)[None, :]
        total += value[:, None] * tl.load(matrix + index[:, None] * width + columns[None, :], wanted, 0.0).to(
            tl.float32
        )
        at += ENTRIES
    tl.store(out + i * width + columns, tl.sum(total, 0), columns < width)


@triton.jit
def code_gradients(  # type: ignore[no-untyped-def]
    rows, latents, matrix, weight, dots, count, WIDTH: tl.constexpr, ENTRIES: tl.constexpr, COLUMNS: tl.constexpr
):
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    live = entries < count
    row, latent = tl.load(rows + entries, live, 0), tl.load(latents + entries, live, 0)
    total = tl.zeros((ENTRIES, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)[None, :]
        left = tl.load(matrix + row[:, None] * WIDTH + columns, columns < WIDTH, 0.0)
        right = tl.load(weight + latent[:, None] * WIDTH + columns, columns < WIDTH, 0.0)
        total += left.to(tl.float32) * right.to(tl.float32)
    tl.store(dots + entries, tl.sum(total, 1), live)


@triton.jit
def adam(  # type: ignore[no-untyped-def]
    gradients, weights, means, squares, low, width, step,
    UNIT: tl.constexpr, LOW: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Projection, both moments, the update, renormalization and the bfloat16 copy, in one pass over the row."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    at, live = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    rate, beta1, beta2, epsilon = tl.load(step), tl.load(step + 1), tl.load(step + 2), tl.load(step + 3)
    grad, weight = tl.load(gradients + at, live, 0.0), tl.load(weights + at, live, 0.0)
    if UNIT:
        grad -= tl.sum(grad * weight, 0) * weight
    mean = beta1 * tl.load(means + at, live, 0.0) + (1 - beta1) * grad
    square = beta2 * tl.load(squares + at, live, 0.0) + (1 - beta2) * grad * grad
    weight -= rate * mean / (tl.sqrt(square) + epsilon)
    if UNIT:
        weight /= tl.maximum(tl.sqrt(tl.sum(weight * weight, 0)), 1e-12)
    tl.store(means + at, mean, live)
    tl.store(squares + at, square, live)
    tl.store(weights + at, weight, live)
    if LOW:
        tl.store(low + at, weight.to(tl.bfloat16), live)
