"""GELU's tanh form in bfloat16, looked up: torch takes half as long over it as over the products around it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sae_pipeline.kernels.cpu.scalars import prange, threaded


@cache
def _table() -> Any:
    every = torch.arange(1 << 16).to(torch.uint16).view(torch.bfloat16)
    return functional.gelu(every, approximate="tanh").view(torch.uint16).numpy()


@threaded
def _look_up(table: Any, bits: Any, out: Any) -> None:
    for i in prange(len(bits)):
        row = bits[i]
        target = out[i]
        for j in range(len(row)):
            target[j] = table[row[j]]


def gelu(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    _look_up(_table(), *(each.view(-1, x.shape[-1]).view(torch.uint16).numpy() for each in (x.contiguous(), out)))
    return out
