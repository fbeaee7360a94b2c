"""sparsify's `cfg.json` and `sae.safetensors`, in a folder that is named after the module."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hub_name

WEIGHTS = "sae.safetensors"


def read(description: dict[str, Any], tensors: dict[str, Tensor], folder: Path, location: str) -> Weights:
    is_transcoder = bool(description.get("transcode"))
    for key, plain in {
        "activation": "topk",
        "signed": False,
        **({} if is_transcoder else {"skip_connection": False}),
    }.items():
        value = description.get(key, plain)
        if value != plain:
            raise DataError(
                f"{location} has `{key}: {json.dumps(value)}`, which cannot be opened. Give a plain TopK SAE or "
                "transcoder."
            )
    tensors["W_enc"] = tensors.pop("encoder.weight").T
    tensors["b_enc"] = tensors.pop("encoder.bias")
    file = folder.parent / "config.json"
    run = json.loads(file.read_bytes()) if file.is_file() else {}
    module = re.fullmatch(r"(?:\w+\.)+\d+(?:\.\w+)*|embed_tokens|wte", folder.name)
    foreign = Foreign(
        "sparsify",
        model=hub_name(run["model"]) if run.get("model") else None,
        module=module[0] if module else None,
        context=run.get("ctx_len"),
        l0=description["k"],
    )
    if is_transcoder:
        foreign = replace(foreign, signal="input", target_module=foreign.module)
    return Weights("topk", tensors, foreign, is_transcoder=is_transcoder)


def sparsify_form(sae: Sae) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = sae.config
    is_topk = BUILT_IN.get(config.architecture, Sae).opens_saelens == "topk"
    if not is_topk or config.standardize or config.soft_cap:
        if is_topk:
            cause = f"has `{'soft_cap' if config.soft_cap else 'standardize'}`"
        else:
            cause = f"is {config.architecture}"
        raise ConfigError(
            f"sparsify has only plain TopK, and this SAE {cause}. Train a plain `architecture: topk`, "
            "or load this one with sae_pipeline.load_sae."
        )
    if len(sae.wiring.decoders) > 1 or len(set(sae.wiring.widths)) > 1:
        raise ConfigError(f"sparsify has nothing like {sae.wiring}. Load it with sae_pipeline.load_sae instead.")
    description: dict[str, Any] = {
        "d_in": sae.width,
        "num_latents": sae.latents,
        "k": sae.k,
        "activation": "topk",
        "normalize_decoder": False,
    }
    if not sae.wiring.reconstructs:
        description |= {"transcode": True, "skip_connection": bool(config.skip)}
    return description, {
        **({"W_skip": sae.W_skip} if config.skip else {}),
        "encoder.weight": sae.encoder,
        "encoder.bias": sae.b_enc,
        "W_dec": sae.W_dec,
        "b_dec": sae.b_dec,
    }
