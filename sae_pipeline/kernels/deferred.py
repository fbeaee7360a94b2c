"""Weights whose gradients stay in factored form until the optimizer uses them."""

from functools import reduce

import torch
from torch import Tensor

from sae_pipeline.kernels.pattern import Gradient, Outer
from sae_pipeline.kernels.portable import Portable


class Deferred:
    """Attached to a weight, it collects what the sparse operations would have added to `grad`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self._weight = weight
        self.low = None if dtype == weight.dtype else weight.detach().to(dtype)
        self.selector: Portable | None = None
        """Selects with this weight, in place of the device's back end."""
        self.outers: list[Outer] = []
        self.rows: list[tuple[Tensor, Tensor]] = []
        """Gradients of a few whole rows: their numbers and values."""
        weight.deferred = self  # type: ignore[attr-defined]

    def take(self) -> Gradient:
        """Everything since the last call, with whatever plain autograd left in `grad`."""
        outers, rows, dense = self.outers, self.rows, self._weight.grad
        self.outers, self.rows, self._weight.grad = [], [], None
        outer = reduce(_stack, outers) if outers else None
        if dense is None and rows and all(numbers is rows[0][0] for numbers, _ in rows):
            return Gradient(outer, reduce(torch.add, (values for _, values in rows)), rows[0][0])
        for numbers, values in rows:
            dense = (torch.zeros_like(self._weight) if dense is None else dense).index_add_(0, numbers, values)
        return Gradient(outer, dense)


def deferred_of(weight: Tensor) -> Deferred | None:
    return getattr(weight, "deferred", None)


def working_copy(weight: Tensor) -> Tensor:
    """The weight in the precision that training computes in."""
    deferred = deferred_of(weight)
    return weight.detach() if deferred is None or deferred.low is None else deferred.low


def _stack(top: Outer, bottom: Outer) -> Outer:
    values, matrix = torch.cat([top.values, bottom.values]), torch.cat([top.matrix, bottom.matrix])
    return Outer(top.pattern.stacked(bottom.pattern), values, matrix)
