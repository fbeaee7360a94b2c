"""Transcoders with random weights, in circuit-tracer's layouts."""

import json

import torch

from sae_pipeline_tests.sae.foreign_files import tensors, write_tensors, write_transcoder_set

WIDTH = 32
LATENTS = 48


def layer_weights(layer, *, skip):
    random = torch.Generator().manual_seed(100 + layer)
    weights = tensors(WIDTH, LATENTS, seed=layer) | {"threshold": 1 + torch.rand(LATENTS, generator=random)}
    weights["W_dec"] *= 0.2
    return weights | ({"W_skip": 0.1 * torch.randn(WIDTH, WIDTH, generator=random)} if skip else {})


def per_layer(folder, model, layers, *, skip=True, hook="mlp.hook_in"):
    weights = [layer_weights(layer, skip=skip) for layer in range(layers)]
    hooks = {"feature_input_hook": hook, "feature_output_hook": "hook_mlp_out"}
    return write_transcoder_set(folder, weights, model_name=str(model), **hooks)


def later_decoders(layer, layers):
    """[latents, this and the later layers, width]"""
    return 0.05 * torch.randn(LATENTS, layers - layer, WIDTH, generator=torch.Generator().manual_seed(layer))


def cross_layer(folder, model, layers):
    hooks = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
    for layer in range(layers):
        own = layer_weights(layer, skip=False)
        own["W_enc"] = own["W_enc"].T
        del own["W_dec"]
        write_tensors(folder / f"W_enc_{layer}.safetensors", {f"{name}_{layer}": each for name, each in own.items()})
        write_tensors(folder / f"W_dec_{layer}.safetensors", {f"W_dec_{layer}": later_decoders(layer, layers)})
    config = {"model_kind": "cross_layer_transcoder", "model_name": str(model)} | hooks
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder
