"""Checkpoints of SAELens and sparsify."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sae_pipeline.config.saes import Training
from sae_pipeline.errors import ConfigError, DataError
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.registry import BUILT_IN

SPARSIFY_WEIGHTS = "sae.safetensors"
_FROM_SAELENS = {opened: name for name, each in BUILT_IN.items() if (opened := vars(each).get("opens_saelens"))}


def load_saelens_tensors(sae: Sae, tensors: dict[str, Tensor]) -> None:
    form = sae.saelens_form()
    assert form is not None
    sae.load_saelens_form({name: tensors[name] for name in form[1]})
    sae.load_state_dict(
        {"encoder": tensors["W_enc"].T, "W_dec": tensors["W_dec"], "b_dec": tensors["b_dec"]}, strict=False
    )


def from_saelens(description: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> Sae:
    name, k = description.get("architecture", "standard"), description.get("k")
    if "topk" in (description.get("activation_fn_str"), description.get("activation_fn")):  # before version 6
        name, k = "topk", description["activation_fn_kwargs"]["k"]
    normalization = description.get("normalize_activations") or "none"
    if (
        name not in _FROM_SAELENS
        or normalization not in ("none", "expected_average_only_in")
        or "finetuning_scaling_factor" in tensors
    ):
        raise DataError(
            f"{folder}: SAELens's {name} with normalize_activations={normalization} cannot be opened. "
            f"Save it for inference as one of {', '.join(_FROM_SAELENS)}, with its scaling folded in."
        )
    if name == "topk" and k is None:
        raise DataError(f"{folder}/cfg.json has no `k`. Add it.")
    latents, width = tensors["W_dec"].shape
    sae = BUILT_IN[_FROM_SAELENS[name]](width, Training(architecture=_FROM_SAELENS[name], latents=latents, k=k or 1))
    load_saelens_tensors(sae, tensors)
    if not description.get("apply_b_dec_to_input", True):
        sae.b_enc.data += sae.encoder.data @ sae.b_dec.data
    if description.get("rescale_acts_by_decoder_norm"):
        norms = sae.W_dec.data.norm(dim=1)
        sae.b_enc.data *= norms
        sae.encoder.data *= norms[:, None]
        sae.W_dec.data /= norms[:, None]
    return sae


def from_sparsify(description: dict[str, Any], tensors: dict[str, Tensor], folder: Path) -> Sae:
    if description.get("activation", "topk") != "topk" or description.get("transcode") or "W_skip" in tensors:
        raise DataError(f"{folder} is a sparsify transcoder or GroupMax coder. Only its TopK SAEs can be opened.")
    latents, width = tensors["W_dec"].shape
    sae = BUILT_IN["topk"](width, Training(latents=latents, k=description["k"]))
    load_saelens_tensors(sae, tensors | {"W_enc": tensors["encoder.weight"].T, "b_enc": tensors["encoder.bias"]})
    return sae


def sparsify_form(sae: Sae) -> tuple[dict[str, Any], dict[str, Tensor]]:
    config = sae.config
    if BUILT_IN.get(config.architecture, Sae).opens_saelens != "topk" or config.standardize or config.soft_cap:
        raise ConfigError(
            f"sparsify has only plain TopK, and this SAE is {config.architecture} or has `standardize` or `soft_cap`. "
            "Load it with sae_pipeline.load_sae instead."
        )
    description = {
        "d_in": sae.width,
        "num_latents": sae.latents,
        "k": sae.k,
        "activation": "topk",
        "normalize_decoder": False,
    }
    return description, {
        "encoder.weight": sae.encoder,
        "encoder.bias": sae.b_enc,
        "W_dec": sae.W_dec,
        "b_dec": sae.b_dec,
    }
