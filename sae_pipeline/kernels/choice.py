"""Choosing a back end for a device."""

import os
import warnings
from functools import cache

import torch
from torch import Tensor

from sae_pipeline.errors import first_line
from sae_pipeline.kernels.deferred import deferred_of
from sae_pipeline.kernels.pattern import AdamState, AdamStep, Gradient, Outer, Pattern
from sae_pipeline.kernels.portable import Portable

_SMALLEST_TO_SCREEN = 1 << 20
_SMALLEST_TO_SCREEN_BESIDE_BFLOAT16 = 1 << 22
_SMALLEST_TO_SCREEN_BESIDE_AMX = 1 << 25
"""Weights of an encoder. The faster the product that screening replaces, the larger it must be to gain."""
_FEWEST_PRODUCTS_TO_SCREEN = 1 << 37
"""For a single product, which must also pay for loading the kernels."""


@cache
def backend_for(device: torch.device) -> Portable:
    """The fastest that works there. `SAE_KERNELS=portable` asks for plain torch."""
    if os.environ.get("SAE_KERNELS") == "portable" or device.type not in ("cpu", "cuda"):
        return Portable()
    if device.type == "cpu":
        from sae_pipeline.kernels.cpu.backend import Cpu

        return Cpu()
    return checked_triton(device)


def use_fastest_selection(encoder: Tensor) -> Portable:
    """Turns on 8-bit screening for an encoder that is being trained, where that is faster. Returns what selects."""
    backend = backend_for(encoder.device)
    deferred = deferred_of(encoder)
    if backend.name != "numba" or deferred is None:
        return backend
    if deferred.low is None:
        smallest = _SMALLEST_TO_SCREEN
    elif torch.cpu.get_capabilities().get("amx_tile"):
        smallest = _SMALLEST_TO_SCREEN_BESIDE_AMX
    else:
        smallest = _SMALLEST_TO_SCREEN_BESIDE_BFLOAT16
    if encoder.numel() >= smallest:
        deferred.selector = screened()
    return deferred.selector or backend


def screener_for(encoder: Tensor) -> Portable | None:
    """What selects faster than a float32 product with these weights, if anything does."""
    is_worthwhile = encoder.numel() >= _SMALLEST_TO_SCREEN and backend_for(encoder.device).name == "numba"
    return screened() if is_worthwhile else None


def largest_products(x: Tensor, weight: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The values and columns of the largest entries in each row of x · weightᵀ, in falling order."""
    is_large = len(x) * weight.numel() >= _FEWEST_PRODUCTS_TO_SCREEN
    if is_large and backend_for(x.device).name == "numba" and (selector := screened()):
        pattern, values = selector.top_k(x, weight, weight.new_zeros(len(weight)), count)
        values, order = values.view(-1, count).sort(descending=True)
        return values, pattern.latents.view(-1, count).gather(1, order)
    parts = [(part @ weight.T).topk(count) for part in x.split(max((1 << 24) // len(weight), 1))]
    return torch.cat([part.values for part in parts]), torch.cat([part.indices for part in parts])


def screened() -> Portable | None:
    from sae_pipeline.kernels.cpu.blocks import usable_instructions
    from sae_pipeline.kernels.cpu.screening import Screened

    usable = usable_instructions()
    return Screened(usable[0]) if usable else None


def checked_triton(device: torch.device) -> Portable:
    try:
        from sae_pipeline.kernels.cuda.backend import Cuda

        backend = Cuda()
        for ours, reference in zip(_exercise(backend, device), _exercise(Portable(), device), strict=True):
            torch.testing.assert_close(ours, reference, rtol=1e-3, atol=1e-3)
    except Exception as error:  # a missing compiler, an old driver and a wrong result all end here
        if isinstance(error, torch.OutOfMemoryError):  # it says nothing of the kernels, and must not be remembered
            raise
        message = f"The Triton kernels failed their self-check ({first_line(error)}); using slower portable ones."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return Portable()
    return backend


def _exercise(backend: Portable, device: torch.device) -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    x, weight, values = (torch.randn(shape, generator=random).to(device) for shape in ((9, 48), (21, 48), (45,)))
    pattern = Pattern.of_grid(torch.randint(20, (9, 5), generator=random).to(device), 21)
    results = [backend.decode(pattern, values, weight.bfloat16()), backend.code_gradients(pattern, x, weight)]
    state = AdamState(weight, torch.zeros_like(weight), torch.ones_like(weight), weight.bfloat16(), True)
    backend.adam(state, Gradient(Outer(pattern, values, x)), x.new_tensor(AdamStep(0.1, 0.9, 0.99, 1e-8)))
    return [*results, backend.latent_sums(pattern, values), *state[:3]]
