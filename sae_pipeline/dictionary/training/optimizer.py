"""Adam on factored gradients, with unit decoder rows."""

import math

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training.recipe import Recipe
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.kernels.deferred import Deferred
from sae_pipeline.kernels.pattern import AdamState, AdamStep, Gradient

BETA2 = 0.99
_EPSILON = 1e-10


class Optimizer:
    def __init__(self, sae: Sae, recipe: Recipe, dtype: torch.dtype, deviation: float, ranks: Ranks) -> None:
        self._recipe = recipe
        self._clip = sae.config.clip
        self._ranks = ranks
        self._split = sae.split
        self._counted_by_another = {
            name for name, axis in sae.latent_axes.items() if axis is None and sae.split.ranks.number
        }
        self._backend = backend_for(sae.b_dec.device)
        self._parameters = {name: parameter for name, parameter in sae.named_parameters() if parameter.requires_grad}
        self._deferred = {name: Deferred(self._parameters[name], dtype) for name in ("encoder", "W_dec")}
        self._scales = {name: deviation if name in sae.signal_scaled else 1.0 for name in self._parameters}
        self._steps = sae.b_dec.new_zeros((len(self._parameters), len(AdamStep._fields)))
        self._rates = {name: sae.rates.get(name, 1) * recipe.rates.get(name, 1) for name in self._parameters}
        self._states = {}
        for name, parameter in self._parameters.items():
            weight = parameter.data if parameter.ndim == 2 else parameter.data.view(1, -1)
            low = self._deferred[name].low if name in self._deferred else None
            self._states[name] = AdamState(
                weight, torch.zeros_like(weight), torch.zeros_like(weight), low, name == "W_dec"
            )

    def schedule(self, number: int) -> None:
        """Sets the rates of a step counted from 0. They are in a tensor, so that a recorded step reads new ones."""
        beta1 = self._recipe.momentum
        correction = math.sqrt(1 - BETA2 ** (number + 1))
        rate = self._recipe.rate(number) * correction / (1 - beta1 ** (number + 1))
        steps = [
            AdamStep(rate * scale * self._rates[name], beta1, BETA2, _EPSILON * correction / scale)
            for name, scale in self._scales.items()
        ]
        self._steps.copy_(torch.tensor(steps), non_blocking=self._steps.is_cuda)

    def step(self) -> None:
        """Applies and clears the gradients."""
        gradients = {name: self._take(name) for name in self._parameters}
        if self._clip or self._ranks.count > 1:
            gradients = self._joined(gradients)
        for (name, gradient), step in zip(gradients.items(), self._steps, strict=True):
            self._backend.adam(self._states[name], gradient, step)

    def _take(self, name: str) -> Gradient:
        if name in self._deferred:
            return self._deferred[name].take()
        grad = self._parameters[name].grad
        self._parameters[name].grad = None
        return Gradient(dense=None if grad is None else grad.reshape(self._states[name].weight.shape))

    def _joined(self, gradients: dict[str, Gradient]) -> dict[str, Gradient]:
        """Summing over devices and clipping both need the gradients formed."""
        formed = {
            name: self._ranks.sum(self._backend.formed(gradient, self._states[name].weight).contiguous())
            for name, gradient in gradients.items()
        }
        if self._clip:
            norm = self._norm(formed)
            factor = (self._clip / (norm + 1e-12)).clamp(max=1)
            formed = {name: grad.mul_(factor) for name, grad in formed.items()}
        return {name: Gradient(dense=grad) for name, grad in formed.items()}

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        """Of the whole dictionary's gradient. What every part has is counted once."""
        counted = [grad for name, grad in gradients.items() if name not in self._counted_by_another]
        return self._split.total(torch.stack([grad.norm() for grad in counted]).square().sum()).sqrt()

    def moments(self) -> dict[str, Tensor]:
        return {
            f"{part}.{name}": getattr(state, part)
            for name, state in self._states.items()
            for part in ("mean", "square")
        }

    def refresh(self) -> None:
        """After the weights were set from outside."""
        for state in self._states.values():
            if state.low is not None:
                state.low.copy_(state.weight)
