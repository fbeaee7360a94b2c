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
from sae_pipeline.engine.hub.layouts import read_if_present, sparsify_module_folder, sparsify_run_config
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hub_name

WEIGHTS = "sae.safetensors"
_MODULE = r"(?:\w+\.)+\d+(?:\.\w+)*|embed_tokens|embed_in|wte"


def read(description: dict[str, Any], tensors: dict[str, Tensor], folder: Path, location: str) -> Weights:
    run = read_if_present(sparsify_run_config(folder))
    foreign = _foreign(sparsify_module_folder(folder).name, run, description["k"])
    is_early_transcoder = _is_early_transcoder(description, run, tensors, foreign.module)
    is_transcoder = is_early_transcoder or bool(description.get("transcode"))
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
    if not is_transcoder:
        return Weights("topk", tensors, foreign)
    foreign = replace(foreign, signal="input", target_module=foreign.module)
    return Weights("topk", tensors, foreign, subtracts_bias=is_early_transcoder, is_transcoder=True)


def _foreign(name: str, run: dict[str, Any], k: int) -> Foreign:
    """`name` is the folder's."""
    model = hub_name(run["model"]) if run.get("model") else None
    foreign = Foreign("sparsify", model=model, context=run.get("ctx_len"), l0=k)
    if layer := re.fullmatch(r"layer_(\d+)(?:\.pt)?", name):  # until July 2024, it took each block's input
        return replace(foreign, hook=f"blocks.{layer[1]}.hook_resid_pre")
    if name in (run.get("hookpoints") or ()) or re.fullmatch(_MODULE, name):
        return replace(foreign, module=name)
    return foreign


def _is_early_transcoder(
    description: dict[str, Any], run: dict[str, Any], tensors: dict[str, Tensor], module: str | None
) -> bool:
    """From November 2024 to February 2025, only the run's config had `transcode`, and `b_dec` was subtracted."""
    if description.get("transcode"):
        return False
    if "transcode" in description or "transcode" in run:
        return bool(run.get("transcode"))
    # It was copied without its run's config. Only a transcoder has a skip, or ignores `normalize_decoder`.
    if description.get("skip_connection"):
        return True
    could_be = not run and (module or "").endswith(".mlp") and description.get("normalize_decoder")
    return bool(could_be and abs(tensors["W_dec"].norm(dim=1).median() - 1) > 0.05)


def sparsify_form(sae: Sae) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = sae.config
    if sae.rescales_rows:
        raise ConfigError("sparsify has no `constant_norm_rescale`. Export it with `--format saelens`.")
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
