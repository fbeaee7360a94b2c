"""The back-end interface, and its reference implementation in plain torch."""

import torch
from torch import Tensor
from torch.nn import functional

from sae_pipeline.kernels.pattern import PADDING, AdamState, Gradient, Outer, Pattern

Selection = tuple[Pattern, Tensor]
"""Entries, and their float32 pre-activations."""
_LANE_LENGTH = 16


class Portable:
    """x is [rows, d] and weights are [latents, d], both in float32 or both in bfloat16. Sums are in float32.

    Selections serve architectures that apply a ReLU, so any entry that is not positive may stand in for another.
    """

    name = "portable"

    def product(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return functional.linear(x, weight, None if bias is None else bias.to(x.dtype))

    def gelu(self, x: Tensor) -> Tensor:
        """In its tanh form, of bfloat16."""
        return functional.gelu(x, approximate="tanh")

    def kth_largest(self, pre: Tensor, k: int) -> Tensor:
        """[rows, 1]"""
        return pre.topk(k, sorted=False).values.amin(1, keepdim=True)

    def top_k(self, x: Tensor, weight: Tensor, bias: Tensor, k: int) -> Selection:
        """The k largest pre-activations of each row."""
        values, latents = _largest(self.product(x, weight, bias), k)
        return Pattern.of_grid(latents, len(weight)), values.flatten().float()

    def batch_top_k(self, x: Tensor, weight: Tensor, bias: Tensor, count: int) -> Selection:
        """The `count` largest pre-activations of the batch, or all the positive ones if there are fewer."""
        pre = self.product(x, weight, bias).flatten()
        places = _largest(pre[None], min(count, len(pre)))[1][0].sort().values
        return _at(places, len(x), len(weight)), pre[places].float()

    def positive(self, x: Tensor, weight: Tensor, bias: Tensor, capacity: int | None) -> Selection:
        """Every positive pre-activation. Given a capacity, a GPU returns just that many entries without waiting:
        padded with `PADDING`, or cut off."""
        pre = self.product(x, weight, bias).flatten()
        if capacity is None or not x.is_cuda:
            places = (pre > 0).nonzero()[:, 0]
            return _at(places, len(x), len(weight)), pre[places].float()
        fires = pre > 0
        places = torch.nonzero_static(fires, size=capacity, fill_value=len(pre))[:, 0]
        values = torch.where(places < len(pre), pre[places.clamp(max=len(pre) - 1)].float(), PADDING)
        # Padding is spread over the rows and latents, or one thread would have to walk it all.
        spread = torch.arange(capacity, device=x.device) * 1_000_003 % len(pre)
        places, order = torch.where(places < len(pre), places, spread).sort(stable=True)
        pattern = _at(places, len(x), len(weight))
        pattern.found = fires.view(len(x), -1).sum(1, dtype=torch.int32).sum()
        return pattern, values[order]

    def by_latent(self, pattern: Pattern) -> tuple[Tensor, Tensor]:
        if pattern.by_latent is None:
            latents, order = pattern.latents.int().sort(stable=True)
            numbers = torch.arange(pattern.size + 1, device=order.device, dtype=torch.int32)
            pattern.by_latent = torch.searchsorted(latents, numbers), order
        return pattern.by_latent

    def latent_sums(self, pattern: Pattern, values: Tensor) -> Tensor:
        """[latents]: the sum of each latent's values."""
        return values.new_zeros(pattern.size).index_add_(0, pattern.latents, values)

    def decode(self, pattern: Pattern, values: Tensor, weight: Tensor) -> Tensor:
        """[rows, d]: the sum over each row's entries of value · weight[latent]."""
        return _bags(pattern.latents, weight, pattern.offsets, values)

    def code_gradients(self, pattern: Pattern, matrix: Tensor, weight: Tensor) -> Tensor:
        """[entries]: matrix[row] · weight[latent]."""
        step = max(1, (1 << 18) // weight.shape[1]) if weight.is_cpu else 1 << 16
        pairs = zip(pattern.rows.split(step), pattern.latents.split(step), strict=True)
        return torch.cat([(matrix[rows].float() * weight[latents].float()).sum(1) for rows, latents in pairs])

    def residuals(
        self, pattern: Pattern, values: Tensor, weight: Tensor, bias: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Reconstruction minus target in the weight's precision, each row's squared error, and the code gradients."""
        residual = self.decode(pattern, values, weight).add_(bias).sub_(target)
        return residual.to(weight.dtype), residual.square().sum(1), self.code_gradients(pattern, residual, weight)

    def weight_gradients(self, outer: Outer) -> Tensor:
        """[latents, d]"""
        starts, order = self.by_latent(outer.pattern)
        return _bags(outer.pattern.rows[order], outer.matrix, starts, outer.values[order])

    def formed(self, gradient: Gradient, like: Tensor) -> Tensor:
        """The gradient as one dense tensor."""
        outer, dense, rows = gradient
        if outer is None and dense is not None and rows is None:
            return dense
        if outer is None:
            total = torch.zeros_like(like)
        else:
            total = self.weight_gradients(outer)
        if dense is None:
            return total
        if rows is None:
            return total.add_(dense)
        return total.index_add_(0, rows, dense)

    def adam(self, state: AdamState, gradient: Gradient, step: Tensor) -> None:
        weight = state.weight
        grad = self.formed(gradient, state.weight)
        if state.unit_rows:
            grad = grad - (grad * weight).sum(1, keepdim=True) * weight
        rate, beta1, beta2, epsilon = step
        state.mean.lerp_(grad, 1 - beta1)
        state.square.lerp_(grad * grad, 1 - beta2)
        weight -= rate * state.mean / state.square.sqrt().add_(epsilon)
        if state.unit_rows:
            weight /= weight.norm(dim=1, keepdim=True).clamp(min=1e-12)
        if state.low is not None:
            state.low.copy_(weight)


def _largest(pre: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """topk over rows. The k largest lie in the k lanes with the largest maxima, so only those are searched."""
    lanes, uneven = divmod(pre.shape[1], _LANE_LENGTH)
    if uneven or lanes < 4 * k:
        values, columns = pre.topk(k, sorted=False)
        return values, columns
    best = pre.view(len(pre), _LANE_LENGTH, lanes).amax(1).topk(k, sorted=False).indices
    columns = (best[:, None] + torch.arange(0, pre.shape[1], lanes, device=pre.device)[:, None]).flatten(1)
    values, places = pre.gather(1, columns).topk(k, sorted=False)
    return values, columns.gather(1, places)


def _at(places: Tensor, height: int, size: int) -> Pattern:
    return Pattern.of_entries(places // size, places % size, height, size)


def _bags(indexes: Tensor, matrix: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(indexes, matrix.float(), offsets[:-1], mode="sum", per_sample_weights=weights)
