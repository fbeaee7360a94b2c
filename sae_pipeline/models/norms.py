"""The two steps of a LayerNorm or an RMSNorm: normalizing a row, and multiplying it by a gain."""

import torch
from torch import Tensor, nn

from sae_pipeline.errors import ConfigError


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or "RMSNorm" in type(module).__name__


def scale_of(norm: nn.Module, x: Tensor) -> Tensor:
    """[..., 1]: what it divides each row by."""
    eps = getattr(norm, "variance_epsilon", None) or getattr(norm, "eps", None) or torch.finfo(torch.float32).eps
    return (_centred(norm, x).square().mean(-1, keepdim=True) + eps).sqrt()


def before_gain(norm: nn.Module, x: Tensor, name: str) -> Tensor:
    """In float32. `name` is the module's, for the message."""
    if not is_norm(norm):
        raise ConfigError(
            f"{name} is a {type(norm).__name__}, and `signal: normalized` needs a LayerNorm or an RMSNorm. "
            "Choose another module or signal."
        )
    return _centred(norm, x) / scale_of(norm, x)


def gain_of(norm: nn.Module, x: Tensor) -> Tensor:
    """[width], for inputs like `x`."""
    ones = torch.ones(x.shape[-1], device=x.device)
    if isinstance(norm, nn.LayerNorm):
        return ones if norm.weight is None else norm.weight.to(ones)
    # It is measured, since Gemma's gain is one plus its weight. `forward` runs no hooks.
    gain: Tensor = norm.forward(ones).to(ones) * scale_of(norm, ones)
    return gain


def _centred(norm: nn.Module, x: Tensor) -> Tensor:
    x = x.float()
    return x - x.mean(-1, keepdim=True) if isinstance(norm, nn.LayerNorm) else x
