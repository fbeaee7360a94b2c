"""Running a model whose weights are in half precision with all its arithmetic in float32.

bfloat16 rounds a logit near 1,500 to a multiple of 8, so the effect of one feature is lost in it. Each weight is
widened only for the operation that uses it, so the model stays as it is and takes little more memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

HALF_TYPES = (torch.float16, torch.bfloat16)
_ONLY_LOOK = {"size", "dim", "numel", "is_floating_point", "__len__", "__hash__", "data_ptr", "stride"}


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_TYPES else value
    if isinstance(value, torch.dtype) and value in HALF_TYPES:
        return torch.float32
    return value


class InFloat32(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        writes = name in ("__setitem__", "__set__") or (name.endswith("_") and not name.endswith("__"))
        if name in _ONLY_LOOK or writes:  # a write to a widened copy would be lost
            return func(*args, **kwargs)
        if name in ("__get__", "embedding"):  # these take a part of a weight, or only a fact about it
            return _widened(func(*args, **kwargs))
        if name in ("half", "bfloat16"):
            return args[0].float()
        return func(*tree_map(_widened, args), **tree_map(_widened, kwargs))
