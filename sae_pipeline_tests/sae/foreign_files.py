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


def write_tensors(file, weights):
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix == ".safetensors":
        save_file({name: each.contiguous() for name, each in weights.items()}, file)
    else:
        torch.save(weights, file)


def write_gemma_scope_2(folder, weights, **config):
    """Without keys it has no config.json, like some published ones."""
    write_tensors(folder / "params.safetensors", {name.lower(): each for name, each in weights.items()})
    if config:
        (folder / "config.json").write_text(json.dumps({"architecture": "jump_relu"} | config))
    return folder


def write_transcoder_set(folder, layers, **config):
    """circuit-tracer's. JSON is YAML too."""
    folder.mkdir(parents=True, exist_ok=True)
    for layer, weights in enumerate(layers):
        renamed = {"activation_function." * (name == "threshold") + name: each for name, each in weights.items()}
        write_tensors(folder / f"layer_{layer}.safetensors", renamed | {"W_enc": weights["W_enc"].T})
    usual = {"model_kind": "transcoder_set", "feature_input_hook": "mlp.hook_in", "feature_output_hook": "mlp.hook_out"}
    (folder / "config.yaml").write_text(json.dumps(usual | config))
    return folder


def write_sparsify(folder, weights, **config):
    linear = {"encoder.weight": weights["W_enc"].T, "encoder.bias": weights["b_enc"]}
    others = {name: each for name, each in weights.items() if not name.endswith("_enc")}
    write_tensors(folder / "sae.safetensors", linear | others)
    (folder / "cfg.json").write_text(json.dumps({"k": 5, "d_in": len(weights["b_dec"])} | config))
    return folder
