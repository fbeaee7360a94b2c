"""The two steps of a LayerNorm or an RMSNorm: normalizing a row, and multiplying it by a gain."""

import torch
from torch import Tensor, nn

from sae_pipeline.errors import ConfigError


def before_gain(norm: nn.Module, x: Tensor, name: str) -> Tensor:
    """In float32. `name` is the module's, for the message."""
    if isinstance(norm, nn.LayerNorm):
        return nn.functional.layer_norm(x.float(), norm.normalized_shape, eps=norm.eps)
    if "RMSNorm" not in type(norm).__name__:
        raise ConfigError(
            f"{name} is a {type(norm).__name__}, and `signal: normalized` needs a LayerNorm or an RMSNorm. "
            "Choose another module or signal."
        )
    eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None)
    return nn.functional.rms_norm(x.float(), x.shape[-1:], eps=eps)


def gain_of(norm: nn.Module, x: Tensor, name: str) -> Tensor:
    """[width], for inputs like `x`."""
    ones = torch.ones(x.shape[-1], device=x.device)
    if isinstance(norm, nn.LayerNorm):
        return ones if norm.weight is None else norm.weight.to(ones)
    # It is measured, since Gemma's gain is one plus its weight. `forward` runs no hooks.
    gain: Tensor = norm.forward(ones).to(ones) / before_gain(norm, ones, name)
    return gain
