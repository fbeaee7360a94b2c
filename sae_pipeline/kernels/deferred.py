"""Weights whose gradients stay in factored form until the optimizer uses them."""

import weakref
from functools import reduce

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from sae_pipeline.kernels.pattern import Gradient, Outer
from sae_pipeline.kernels.portable import Portable

_BY_WEIGHT = WeakIdKeyDictionary()
"""The `Deferred` of each weight that is being trained. An entry goes when its weight does."""


class Deferred:
    """Once it exists for a weight, it collects what the sparse operations would have added to `grad`."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        self._weight = weakref.ref(weight)  # or else the weight would never leave `_BY_WEIGHT`
        self.low = None if dtype == weight.dtype else weight.detach().to(dtype)
        self.selector: Portable | None = None
        """Selects with this weight, in place of the device's back end."""
        self.outers: list[Outer] = []
        self.rows: list[tuple[Tensor, Tensor]] = []
        """Gradients of a few whole rows: their numbers and values."""
        _BY_WEIGHT[weight] = self

    def take(self) -> Gradient:
        """Everything since the last call, with whatever plain autograd left in `grad`."""
        weight = self._weight()
        assert weight is not None
        outers = self.outers
        rows = self.rows
        dense = weight.grad
        self.outers = []
        self.rows = []
        weight.grad = None
        outer = reduce(_stack, outers) if outers else None
        if dense is None and rows and all(numbers is rows[0][0] for numbers, _ in rows):
            return Gradient(outer, reduce(torch.add, (values for _, values in rows)), rows[0][0])
        for numbers, values in rows:
            dense = (torch.zeros_like(weight) if dense is None else dense).index_add_(0, numbers, values)
        return Gradient(outer, dense)


def deferred_of(weight: Tensor) -> Deferred | None:
    deferred: Deferred | None = _BY_WEIGHT.get(weight)
    return deferred


def working_copy(weight: Tensor) -> Tensor:
    """The weight in the precision that training computes in."""
    deferred = deferred_of(weight)
    if deferred is None or deferred.low is None:
        return weight.detach()
    return deferred.low


def _stack(top: Outer, bottom: Outer) -> Outer:
    values = torch.cat([top.values, bottom.values])
    matrix = torch.cat([top.matrix, bottom.matrix])
    return Outer(top.pattern.stacked(bottom.pattern), values, matrix)
