"""Other libraries' checkpoints, written by hand from their formats."""

import json

import numpy as np
import torch
from safetensors.torch import save_file


def tensors(width=32, latents=48, seed=0):
    random = torch.Generator().manual_seed(seed)
    shapes = {"W_enc": (width, latents), "W_dec": (latents, width), "b_enc": (latents,), "b_dec": (width,)}
    return {name: 0.3 * torch.randn(shape, generator=random) + 0.1 for name, shape in shapes.items()}


def write_saelens(folder, weights, **stated):
    folder.mkdir(parents=True, exist_ok=True)
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(stated))
    return folder


def write_gemma_scope(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(folder / "params.npz", **{name: each.numpy() for name, each in weights.items()})
    return folder


def write_dictionary_learning(folder, state, name, **trainer):
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(state, folder / "ae.pt")
    (folder / "config.json").write_text(
        json.dumps({"trainer": {"dict_class": name, **trainer}, "buffer": {"ctx_len": 128}})
    )
    return folder
