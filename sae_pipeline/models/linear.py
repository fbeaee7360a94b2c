"""Quicker linear layers on a CPU. They compute the same function, apart from the last bits."""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sae_pipeline.kernels.linear import FEWEST_WEIGHTS, linear, onednn_types


def use_quick_linear(model: nn.Module) -> None:
    """The modules stay as they are, with their names and hooks. Those that something else has wrapped are left."""
    for module in model.modules():
        if type(module) not in (nn.Linear, Conv1D) or "forward" in vars(module):
            continue
        weight = module.weight
        if (
            type(weight) is nn.Parameter
            and weight.is_cpu
            and weight.numel() >= FEWEST_WEIGHTS
            and weight.dtype in onednn_types()
        ):
            if type(module) is Conv1D:  # it keeps its shape, and lies in memory as a linear layer's does
                weight.data = weight.data.T.contiguous().T
            module.forward = partial(_forward, module)


def _forward(module: Any, x: Tensor) -> Tensor:
    return linear(x, module.weight.T if type(module) is Conv1D else module.weight, module.bias)
