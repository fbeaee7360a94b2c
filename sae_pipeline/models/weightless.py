"""Models without their weights, for questions about structure and shapes."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from sae_pipeline.engine.hub.pretrained import quiet_transformers


def skeleton(make: Callable[[], nn.Module]) -> Any:
    """Its parameters are on the meta device."""
    from accelerate import init_empty_weights

    with init_empty_weights(), quiet_transformers():
        return make()


def from_config(loader: Any, config: Any) -> Any:
    """`loader` is a class of transformers, or one of its Auto classes."""
    return skeleton(lambda: getattr(loader, "from_config", loader)(config))


def with_zeros(model: Any) -> Any:
    """Makes a skeleton run, in float32. Its parameters share zeros that take no memory, as they are never written."""
    zeros = torch.from_numpy(np.zeros(max((each.numel() for each in model.parameters()), default=0), np.float32))
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(zeros[: parameter.numel()].view(parameter.shape), requires_grad=False))
    return model.float().eval()
