"""Gemma Scope 2's `params.safetensors`. Where `config.json` is missing, the names of its folders say as much."""

import re
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor

from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.engine.hub.layouts import read_if_present
from sae_pipeline.errors import DataError
from sae_pipeline.models.foreign import Foreign

WEIGHTS = "params.safetensors"
_HOOKS_BY_MODULE = {
    "output": "hook_resid_post",
    "self_attn.o_proj.input": "attn.hook_z",
    "pre_feedforward_layernorm.output": "mlp.hook_in",
    "post_feedforward_layernorm.output": "hook_mlp_out",
}
_HOOKS_BY_FOLDER = {
    "resid_post": ("hook_resid_post", "hook_resid_post"),
    "attn_out": ("attn.hook_z", "attn.hook_z"),
    "mlp_out": ("hook_mlp_out", "hook_mlp_out"),
    "transcoder": ("mlp.hook_in", "hook_mlp_out"),
}
"""What it reads, and what it writes."""


def read_tensors(file: Path) -> dict[str, Tensor]:
    """Under SAELens's names."""
    tensors = {re.sub("^w_", "W_", name): tensor.float() for name, tensor in load_file(file).items()}
    if "affine_skip_connection" in tensors:
        tensors["W_skip"] = tensors.pop("affine_skip_connection").T
    return tensors


def read(folder: Path, location: str) -> Weights:
    config = read_if_present(folder / "config.json")
    for key, plain in {"architecture": ("jump_relu",), "type": ("sae", "transcoder")}.items():
        if config.get(key, plain[0]) not in plain:
            raise DataError(
                f"{location} has `{key}: {config[key]}`, which cannot be opened. Give one with {' or '.join(plain)}."
            )
    if "hf_hook_point_in" in config:
        hook = _hook_at(config["hf_hook_point_in"], location)
        target = _hook_at(config.get("hf_hook_point_out") or config["hf_hook_point_in"], location)
    else:
        hook, target = _hooks_in_path(location)
    is_transcoder = hook != target or config.get("type") == "transcoder"
    foreign = Foreign(
        "Gemma Scope 2",
        model_name(config.get("model_name"), location),
        hook,
        context=1024,
        prepend_bos=True,
        l0=config.get("l0"),
        target_hook=target if is_transcoder else None,
    )
    tensors = read_tensors(folder / WEIGHTS)
    return Weights("jumprelu", tensors, foreign, subtracts_bias=False, is_transcoder=is_transcoder)


def _hook_at(point: str, location: str) -> str:
    found = re.fullmatch(r"model\.(?:language_model\.)?layers\.(\d+)\.(.*)", point)
    if not found or found[2] not in _HOOKS_BY_MODULE:
        raise DataError(
            f"{location} names the site {point}, which no release of Gemma Scope 2 has. "
            f"In config.json, end it with one of {', '.join(_HOOKS_BY_MODULE)}."
        )
    return f"blocks.{found[1]}.{_HOOKS_BY_MODULE[found[2]]}"


def _hooks_in_path(location: str) -> tuple[str, str]:
    found = re.search(rf"/({'|'.join(_HOOKS_BY_FOLDER)})(?:_all)?/layer_(\d+)_[^/]*(?:/{WEIGHTS})?/?$", location)
    if not found:
        raise DataError(
            f"{location} has no config.json, so nothing says whether it is an SAE or a transcoder. Copy that file too, "
            "or keep the release's folders, as in resid_post/layer_12_width_16k_l0_small."
        )
    read, written = (f"blocks.{found[2]}.{hook}" for hook in _HOOKS_BY_FOLDER[found[1]])
    return read, written


def model_name(stated: str | None, location: str) -> str | None:
    """Its name on the hub, which the files spell in several ways."""
    release = re.search(r"gemma-scope-2-(\d+[mb]-(?:pt|it))", location)
    if not stated and release:
        stated = f"gemma-3-{release[1]}"
    gemma = re.fullmatch(r"(?:google/)?gemma-v?3-(.*)", stated or "")
    if not gemma:
        return stated
    return f"google/gemma-3-{gemma[1]}".replace("270m-pt", "270m")
