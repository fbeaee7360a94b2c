"""dictionary_learning's `config.json` and `ae.pt`."""

import json
import pickle
import re
from pathlib import Path
from typing import Any

import torch

from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.errors import DataError
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hub_name

WEIGHTS = "ae.pt"
_CLASSES = {
    "AutoEncoder": "standard",
    "AutoEncoderNew": "standard",
    "GatedAutoEncoder": "gated",
    "JumpReluAutoEncoder": "jumprelu",
    "AutoEncoderTopK": "topk",
    "BatchTopKSAE": "jumprelu",
    "MatryoshkaBatchTopKSAE": "jumprelu",
}
_NAMES = {"encoder.bias": "b_enc", "gate_bias": "b_gate", "mag_bias": "b_mag"}
_NAMES |= dict.fromkeys(("bias", "decoder_bias", "decoder.bias"), "b_dec")
_TRANSPOSED = {"encoder.weight": "W_enc", "decoder.weight": "W_dec"}
_HOOKS = {r"resid|^layer": "hook_resid_post", r"mlp": "hook_mlp_out", r"att": "hook_attn_out"}
"""By its `submodule_name`, which is free text."""


def read(folder: Path, location: str) -> Weights:
    description = json.loads((folder / "config.json").read_bytes())
    trainer = description["trainer"]
    name = trainer["dict_class"]
    if name not in _CLASSES:
        raise DataError(
            f"{location} has `dict_class: {name}`, which cannot be opened. These can: {', '.join(_CLASSES)}."
        )
    try:
        state = torch.load(folder / WEIGHTS, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise DataError(
            f"{location}/{WEIGHTS} holds more than tensors, and no pickle is run. Save the SAE's `state_dict()` there."
        ) from error
    if "ae" in state:
        raise DataError(f"{location}/{WEIGHTS} is the backup of an unfinished run. Give one that has ended.")
    architecture = _CLASSES[name]
    unused = {"k", "group_sizes"}
    if architecture == "topk":
        unused.add("threshold")
    tensors = {
        _TRANSPOSED.get(key) or _NAMES.get(key, key): (tensor.T if key in _TRANSPOSED else tensor).float()
        for key, tensor in state.items()
        if key not in unused
    }
    foreign = _foreign(trainer, description.get("buffer", {}), int(state["k"]) if "k" in state else trainer.get("k"))
    return Weights(architecture, tensors, foreign, subtracts_bias=name not in ("AutoEncoderNew", "JumpReluAutoEncoder"))


def _foreign(trainer: dict[str, Any], buffer: dict[str, Any], k: int | None) -> Foreign:
    submodule = trainer.get("submodule_name") or ""
    layer = trainer.get("layer")
    side = buffer.get("io", "out")
    hook = next((hook for pattern, hook in _HOOKS.items() if re.search(pattern, submodule)), None)
    if side != "out":
        hook = {"hook_resid_post": "hook_resid_pre", "hook_mlp_out": "mlp.hook_in"}.get(hook or "")
    return Foreign(
        "dictionary_learning",
        model=hub_name(trainer["lm_name"]) if trainer.get("lm_name") else None,
        hook=f"blocks.{layer}.{hook}" if hook and layer is not None else None,
        context=buffer.get("ctx_len"),
        l0=k or trainer.get("target_l0"),
    )
