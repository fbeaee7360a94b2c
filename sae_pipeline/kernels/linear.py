"""A linear layer by the fastest routine that the CPU has. It needs no compiled kernel."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import has_torch_function

from sae_pipeline.engine.hardware import has_native_bfloat16

FEWEST_WEIGHTS = 1 << 16
"""With fewer, setting the routine up takes longer than it saves."""


@cache
def onednn_types() -> frozenset[torch.dtype]:
    """Those in which oneDNN's own linear layer is faster than torch's.

    torch gives float32 to MKL, which is the faster with AVX2, and half as fast with AMD's AVX-512. In bfloat16, torch
    first copies the bias into every row.
    """
    if torch.backends.cpu.get_cpu_capability() != "AVX512" or not torch.backends.mkldnn.is_available():
        return frozenset()
    return frozenset([torch.float32, torch.bfloat16] if has_native_bfloat16("cpu") else [torch.float32])


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return product


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `functional.linear`, which it calls wherever autograd, autocast or a mode needs to see the operation."""
    is_followed = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or has_torch_function((x, weight))
    suits = x.is_cpu and x.ndim > 1 and x.dtype == weight.dtype and x.dtype in onednn_types()
    if is_followed or not suits or weight.numel() < FEWEST_WEIGHTS or not x.numel():
        return functional.linear(x, weight, bias)
    return onednn_linear(x, weight, bias)
