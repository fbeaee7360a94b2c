"""Gemma Scope's `params.npz`. Only its repository's and folders' names say what it was trained on."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.models.foreign import Foreign

WEIGHTS = "params.npz"
_HOOKS = {"res": "hook_resid_post", "mlp": "hook_mlp_out", "att": "attn.hook_z", "transcoders": "ln2.hook_normalized"}


def read_tensors(file: Path) -> dict[str, torch.Tensor]:
    """Under SAELens's names."""
    with np.load(file, allow_pickle=False) as arrays:
        tensors = {re.sub("^w_", "W_", name): torch.from_numpy(array).float() for name, array in arrays.items()}
    if "scaling_factor" in tensors:
        tensors["W_dec"] *= tensors.pop("scaling_factor")[:, None]
    return tensors


def read(folder: Path, location: str, *, has_target: bool) -> Weights:
    """An SAE's file looks like a transcoder's. Where no name tells, it goes by whether the project gives a `target`."""
    tensors = read_tensors(folder / WEIGHTS)
    release = re.search(r"gemma-scope-(\d+b)-(pt|it)-(res|mlp|att|transcoders)(.*)", location)
    if release is None:
        is_transcoder = has_target or bool(re.search(r"transcoder[^/]*/layer_\d+/width_", location))
        return Weights("jumprelu", tensors, Foreign("Gemma Scope"), subtracts_bias=False, is_transcoder=is_transcoder)
    size, tuning, kind, rest = release.groups()
    layer = re.search(r"layer_(\d+)", rest)
    l0 = re.search(r"average_l0_(\d+)", rest)
    hook = f"blocks.{layer[1]}.{_HOOKS[kind]}" if layer else None
    if "/embedding/" in rest:  # it saw the embeddings before Gemma multiplies them by the root of the width
        hook = "hook_embed"
        root = len(tensors["b_dec"]) ** 0.5
        tensors |= {"W_enc": tensors["W_enc"] / root} | {name: tensors[name] * root for name in ("W_dec", "b_dec")}
    model = f"google/gemma-2-{size}-it" if tuning == "it" else f"google/gemma-2-{size}"
    foreign = Foreign("Gemma Scope", model, hook, context=1024, prepend_bos=True, l0=int(l0[1]) if l0 else None)
    if kind == "transcoders":
        foreign = replace(foreign, target_hook=f"blocks.{layer[1]}.hook_mlp_out" if layer else None)
    return Weights("jumprelu", tensors, foreign, subtracts_bias=False, is_transcoder=kind == "transcoders")
