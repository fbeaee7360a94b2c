"""Encoders and decoders that are too large for a device, or for memory. They come to the device a block at a time."""

import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor

from sae_pipeline.engine.limits import host_memory

Allocate = Callable[[int, int], Tensor]
"""Gives a matrix of zeros with so many rows and columns."""
VALUES_PER_BLOCK = 1 << 26
_SHARE_OF_MEMORY = 1 / 8


def on_disk(scratch: Path) -> Allocate:
    """Each matrix is a mapped file in that folder, which has no name and goes when the matrix does."""

    def allocate(rows: int, columns: int) -> Tensor:
        size = 4 * rows * columns
        with tempfile.TemporaryFile(dir=scratch) as file:
            # A full disk is then an error here, and no crash on a later write. macOS lacks the call.
            getattr(os, "posix_fallocate", lambda *_: file.truncate(size))(file.fileno(), 0, size)
            return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.float32).view(rows, columns)

    return allocate


def wherever_it_fits(scratch: Path) -> Allocate:
    def allocate(rows: int, columns: int) -> Tensor:
        is_small = 4 * rows * columns <= _SHARE_OF_MEMORY * host_memory()
        return torch.zeros(rows, columns) if is_small else on_disk(scratch)(rows, columns)

    return allocate


def placeholder(rows: int, columns: int) -> Tensor:
    """It takes no memory, and is there to be replaced."""
    return torch.zeros(1).expand(rows, columns)


def row_blocks(matrix: Tensor, device: torch.device, numbers: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """The matrix's rows on the device, or only those with the `numbers`. Each block comes with its place among them."""
    count = len(matrix) if numbers is None else len(numbers)
    size = max(VALUES_PER_BLOCK // matrix.shape[1], 1)
    for start in range(0, count, size):
        span = slice(start, min(start + size, count))
        yield span, matrix[span if numbers is None else numbers[span].to(matrix.device)].to(device)
