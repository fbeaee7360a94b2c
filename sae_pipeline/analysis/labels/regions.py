"""Embeddings of a picture's regions, from the one pass of the image tower that also embeds the whole picture."""

import math
from typing import Any

import torch
from torch import Tensor

SIDE = 7
"""A picture has SIDE × SIDE regions, which overlap."""
_WIDTH = 3 / 14
"""Of a region, as a share of the picture's."""


def region_at(patch: int, grid: int) -> int:
    """The region whose centre is nearest to that patch of a grid × grid picture."""
    row, column = divmod(patch, grid)
    return int((row + 0.5) / grid * SIDE) * SIDE + int((column + 0.5) / grid * SIDE)


def patches_of_regions(grid: int) -> Tensor:
    """[regions, patches in one]: their numbers in a grid × grid picture."""
    width = max(round(_WIDTH * grid), 1)
    centres = (torch.arange(SIDE) + 0.5) / SIDE * grid
    firsts = (centres - width / 2 + 0.5).floor().long().clamp(0, grid - width)
    along = firsts[:, None] + torch.arange(width)
    return (along[:, None, :, None] * grid + along[None, :, None, :]).reshape(SIDE * SIDE, -1)


def embed_regions(model: Any, output: Any) -> Tensor:
    """[pictures, regions, width], from the tower's output with its hidden states."""
    tower = model.vision_model
    if hasattr(tower, "head"):  # SigLIP pools by attention, which can be given a region's patches alone
        patches = _by_region(output.last_hidden_state)
        pooled: Tensor = tower.head(patches.flatten(0, 1))
        return pooled.view(*patches.shape[:2], -1)
    # CLIP's class token attends to the last layer's values, so those say what each patch is (Zhou et al., 2022).
    last = tower.encoder.layers[-1]
    values = last.self_attn.out_proj(last.self_attn.v_proj(last.layer_norm1(output.hidden_states[-2][:, 1:])))
    projected: Tensor = model.visual_projection(tower.post_layernorm(_by_region(values).mean(2)))
    return projected


def _by_region(patches: Tensor) -> Tensor:
    """From [pictures, patches, width] to [pictures, regions, patches in one, width]."""
    return patches[:, patches_of_regions(math.isqrt(patches.shape[1])).to(patches.device)]
