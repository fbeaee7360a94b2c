"""Sorting, picking and copying latents, along the axis that each tensor of a dictionary has for them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sae_pipeline.dictionary.base import Sae, new_sae


def latent_tensors(sae: Sae) -> Iterator[tuple[str, Tensor]]:
    """Each tensor that has an entry for every latent, as a view with the latents along its first axis."""
    tensors = sae.state_dict()
    axes = sae.latent_axes
    if tensors.keys() - axes.keys():
        axes = _axes_that_grow(sae) | axes
    for name, tensor in tensors.items():
        axis = axes.get(name)
        if axis is not None:
            yield name, tensor.movedim(axis, 0)


def reorder(sae: Sae, order: Tensor) -> None:
    """Renumbers the latents in place, so that `order` lists their old numbers."""
    for _, tensor in latent_tensors(sae):
        tensor.copy_(tensor[order])


def only_latents(sae: Sae, numbers: Tensor) -> Sae:
    """A smaller dictionary of just those latents."""
    part = _resized(sae, len(numbers)).to(sae.b_dec.device)
    whole = dict(latent_tensors(sae))
    for name, tensor in latent_tensors(part):
        tensor.copy_(whole[name][numbers])
    shared = {name: tensor for name, tensor in sae.state_dict().items() if name not in whole}
    part.load_state_dict(shared, strict=False)
    part.metadata = sae.metadata
    return part.requires_grad_(False)


def _resized(sae: Sae, latents: int) -> Sae:
    config = sae.config.model_copy(update={"latents": latents, "k": min(sae.k, latents)})
    with torch.random.fork_rng(devices=[]):
        return new_sae(type(sae), sae.wiring, config)


def _axes_that_grow(sae: Sae) -> dict[str, int | None]:
    """A user's class need not declare its tensors' axes: they are those that double when the latents do."""
    larger = _resized(sae, 2 * sae.latents).state_dict()
    axes: dict[str, int | None] = {}
    for name, tensor in sae.state_dict().items():
        for axis, size in enumerate(tensor.shape):
            if size == sae.latents and larger[name].shape[axis] == 2 * size:
                axes[name] = axis
    return axes
