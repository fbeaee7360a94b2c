"""Differentiable sparse operations, from which architectures are written.

Selecting costs one dense product. Everything after it, backward included, is in proportion to the entries kept.
Inputs get no gradient. Targets do, which is how a transcoder's skip learns.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.kernels.deferred import deferred_of, working_copy
from sae_pipeline.kernels.pattern import Outer, Pattern


@dataclass
class Codes:
    """A sparse [rows, latents] matrix."""

    pattern: Pattern
    values: Tensor

    def with_values(self, values: Tensor) -> "Codes":
        return Codes(self.pattern, values)

    def relu(self) -> "Codes":
        return self.with_values(self.values.relu())

    def per_entry(self, per_latent: Tensor) -> Tensor:
        """A [latents] parameter's value at each entry."""
        return _apply(_PerEntry, per_latent, self.pattern)

    def only(self, mask: Tensor) -> "Codes":
        return Codes(self.pattern.only(mask), self.values[mask])

    def in_groups(self, group: Tensor, groups: int) -> "Codes":
        """[groups · rows, latents]: each entry moves to the copy of its row that its group owns."""
        old = self.pattern
        rows, order = (group * old.height + old.rows).sort(stable=True)
        return Codes(Pattern.of_entries(rows, old.latents[order], groups * old.height, old.size), self.values[order])

    def dense(self) -> Tensor:
        empty = self.values.new_zeros((self.pattern.height, self.pattern.size))
        return empty.index_put((self.pattern.rows, self.pattern.latents), self.values, accumulate=True)


def top_k(x: Tensor, encoder: Tensor, bias: Tensor, k: int) -> Codes:
    """The k largest of x · encoderᵀ + bias in each row."""
    return _select("top_k", x, encoder, bias, k)


def batch_top_k(x: Tensor, encoder: Tensor, bias: Tensor, count: int) -> Codes:
    """The `count` largest of x · encoderᵀ + bias over the whole batch."""
    return _select("batch_top_k", x, encoder, bias, count)


def positive(x: Tensor, encoder: Tensor, bias: Tensor, capacity: int | None = None) -> Codes:
    """The positive entries of x · encoderᵀ + bias. A GPU keeps at most `capacity`, and then need not be waited for."""
    return _select("positive", x, encoder, bias, capacity)


def decode(codes: Codes, decoder: Tensor) -> Tensor:
    """codes · decoder"""
    return _apply(_Decode, codes.values, decoder, codes.pattern)


def squared_errors(codes: Codes, decoder: Tensor, bias: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's |codes · decoder + bias - target|², and the residuals, which carry no gradient."""
    errors, residual = _apply(_SquaredErrors, codes.values, decoder, bias, target, codes.pattern)
    return errors, residual


def subtract_skip(target: Tensor, x: Tensor, weight: Tensor, rows: slice = slice(None, None, 1)) -> Tensor:
    """target - x · weightᵀ, in the precision of x. The weight's gradient is estimated from the strided `rows`."""
    return _apply(_SubtractSkip, weight, target, x, rows)


def take_rows(weight: Tensor, numbers: Tensor) -> Tensor:
    """weight[numbers] for distinct numbers, in the working precision, without a gradient of the weight's size."""
    if deferred_of(weight):
        return _apply(_TakeRows, weight, numbers)
    return weight[numbers]


def _apply(function: type[Function], *arguments: Any) -> Tensor:
    result: Tensor = function.apply(*arguments)
    return result


def _select(rule: str, x: Tensor, encoder: Tensor, bias: Tensor, amount: int | None) -> Codes:
    screener = getattr(deferred_of(encoder), "selector", None)
    if screener:  # it works from the weights themselves, whatever the rest of the step computes in
        pattern, values = getattr(screener, rule)(x.float(), encoder.detach(), bias.detach(), amount)
    else:
        pattern, values = getattr(backend_for(x.device), rule)(x, working_copy(encoder), bias.detach(), amount)
    return Codes(pattern, _apply(_Selected, encoder, bias, x, pattern, values))


def _weight_gradient(weight: Tensor, outer: Outer) -> Tensor | None:
    deferred = deferred_of(weight)
    if deferred:
        deferred.outers.append(outer)
        return None
    return backend_for(weight.device).weight_gradients(outer)


class _Selected(Function):
    @staticmethod
    def forward(ctx: Any, encoder: Tensor, bias: Tensor, x: Tensor, pattern: Pattern, values: Tensor) -> Tensor:
        ctx.kept = encoder, x, pattern
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        encoder, x, pattern = ctx.kept
        to_bias = backend_for(x.device).latent_sums(pattern, grad)
        return _weight_gradient(encoder, Outer(pattern, grad, x)), to_bias, None, None, None


class _SubtractSkip(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, target: Tensor, x: Tensor, rows: slice) -> Tensor:
        ctx.kept = x, rows
        product = backend_for(x.device).product(x, weight.to(x.dtype)).float()
        return torch.sub(target, product, out=product)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, rows = ctx.kept
        return (grad[rows].T.to(x.dtype) @ x[rows]).float().mul_(-rows.step), None, None, None


class _PerEntry(Function):
    @staticmethod
    def forward(ctx: Any, per_latent: Tensor, pattern: Pattern) -> Tensor:
        ctx.pattern = pattern
        return per_latent[pattern.latents]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return backend_for(grad.device).latent_sums(ctx.pattern, grad), None


class _Decode(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, decoder: Tensor, pattern: Pattern) -> Tensor:
        ctx.kept = values.detach(), decoder, pattern
        return backend_for(values.device).decode(pattern, values, working_copy(decoder))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        values, decoder, pattern = ctx.kept
        weight = working_copy(decoder)
        to_values = backend_for(grad.device).code_gradients(pattern, grad, weight)
        return to_values, _weight_gradient(decoder, Outer(pattern, values, grad.to(weight.dtype))), None


class _SquaredErrors(Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, decoder: Tensor, bias: Tensor, target: Tensor, pattern: Pattern) -> Any:
        residual, errors, dots = backend_for(values.device).residuals(
            pattern, values, working_copy(decoder), bias, target
        )
        ctx.kept = values.detach(), decoder, pattern, residual.detach(), dots
        ctx.mark_non_differentiable(residual)
        ctx.set_materialize_grads(False)
        return errors, residual

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        values, decoder, pattern, residual, dots = ctx.kept
        per_row = 2 * grad
        per_entry = per_row[pattern.rows]
        to_decoder = _weight_gradient(decoder, Outer(pattern, values * per_entry, residual))
        to_target = -per_row[:, None] * residual if ctx.needs_input_grad[3] else None
        return dots * per_entry, to_decoder, (per_row.to(residual.dtype) @ residual).float(), to_target, None


class _TakeRows(Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, numbers: Tensor) -> Tensor:
        ctx.kept = deferred_of(weight), numbers
        return working_copy(weight)[numbers]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        deferred, numbers = ctx.kept
        deferred.rows.append((numbers, grad.float()))
        return None, None
