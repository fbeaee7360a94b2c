"""SAELens's `cfg.json` and `sae_weights.safetensors`, of any version."""

import re
from dataclasses import replace
from typing import Any

from torch import Tensor

from sae_pipeline.dictionary.formats.weights import ARCHITECTURES, Weights
from sae_pipeline.errors import DataError
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hub_name

TRANSCODERS = {
    ("standard", False): "transcoder",
    ("standard", True): "skip_transcoder",
    ("jumprelu", False): "jumprelu_transcoder",
    ("jumprelu", True): "jumprelu_skip_transcoder",
}
"""By the SAE whose codes it has, and whether it has a skip."""
_CENTRED_RELEASES = (
    "GPT2-Small-SAEs-Reformatted",
    "GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    "gpt2-small-mlp-out-saes",
)
"""SAELens's own list gives these `center_writing_weights`, which their files do not state."""
_NORMALIZATIONS = ("none", "expected_average_only_in", "layer_norm", "constant_norm_rescale")
_WRITTEN = r"hook_(resid_\w+|mlp_out|attn_out|embed)$"
_CHANGED_BY = {"fold_ln": r"mlp\.hook_in", "fold_value_biases": r"attn\.hook_[zv]$"}
"""TransformerLens's options that give other rows than the Hugging Face model has, and where."""


def read(description: dict[str, Any], tensors: dict[str, Tensor], location: str) -> Weights:
    stated = description | (description.get("metadata") or {})  # before version 6 it is all in one
    name = stated.get("architecture", "standard")
    options = stated.get("activation_fn_kwargs") or {}
    plain = next((plain for (plain, _), own in TRANSCODERS.items() if own == name), None)
    name = plain or name
    is_transcoder = plain is not None
    function = stated.get("activation_fn_str") or stated.get("activation_fn") or "relu"
    if function == "topk":
        name = "topk"
    k = options["k"] if function == "topk" else stated.get("k")
    normalization = stated.get("normalize_activations") or "none"
    normalization = "expected_average_only_in" if normalization is True else normalization
    refused = {
        f"architecture: {name}": name not in ARCHITECTURES,
        f"activation_fn: {function}": function not in ("relu", "topk"),
        "signed: true": options.get("signed"),
        f"normalize_activations: {normalization}": normalization
        not in (("none",) if is_transcoder else _NORMALIZATIONS),
    }
    for setting in filter(refused.get, refused):
        raise DataError(
            f"{location} has `{setting}`, which cannot be opened. Save it with SAELens for inference, as one of "
            f"{', '.join(ARCHITECTURES)}, on rows as they are."
        )
    if name == "topk" and k is None:
        raise DataError(f"{location}/cfg.json has no `k`. Add it.")
    for key in tensors.keys() & {"scaling_factor", "finetuning_scaling_factor"}:
        tensors["W_dec"] *= tensors.pop(key)[:, None]
    if stated.get("rescale_acts_by_decoder_norm"):
        norms = tensors["W_dec"].norm(dim=1)
        tensors["b_enc"] *= norms
        tensors["W_enc"] *= norms
        tensors["W_dec"] /= norms[:, None]
    foreign = _foreign(stated, k, location)
    subtracts = stated.get("apply_b_dec_to_input", True)
    if is_transcoder:
        return Weights(name, tensors, _with_target(foreign, stated, location), subtracts_bias=False, is_transcoder=True)
    foreign = replace(foreign, constant_norm_rescale=normalization == "constant_norm_rescale")
    return Weights(
        name, tensors, foreign, subtracts, normalization == "layer_norm", normalization == "expected_average_only_in"
    )


def _with_target(foreign: Foreign, stated: dict[str, Any], location: str) -> Foreign:
    hook = stated.get("hook_name_out") or ""
    is_centred = (stated.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    if foreign.center_writing_weights or (is_centred and re.search(_WRITTEN, hook)):
        raise DataError(
            f"{location} was trained with `center_writing_weights`, which changes its rows. No Hugging Face model has "
            "those. To open it for rows of your own from TransformerLens, remove that key from cfg.json."
        )
    module = (stated.get("hf_hook_name_out") or "").removesuffix(".output")
    return replace(foreign, target_hook=hook or None, target_module=module or None)


def _foreign(stated: dict[str, Any], k: float | None, location: str) -> Foreign:
    hook = stated.get("hook_name") or stated.get("hook_point") or ""
    processing = stated.get("model_from_pretrained_kwargs") or {}
    for option, where in _CHANGED_BY.items():
        if processing.get(option) and re.search(where, hook):
            raise DataError(
                f"{location} was trained with `{option}`, which changes the rows at {hook}. No Hugging Face model has "
                f"those. To open it for rows of your own from TransformerLens, remove `{option}` from cfg.json."
            )
    is_centred = processing.get("center_writing_weights", any(name in location for name in _CENTRED_RELEASES))
    is_module = stated.get("model_class_name") == "AutoModelForCausalLM"
    module = hook if is_module else stated.get("hf_hook_name") or ""
    head = stated.get("hook_head_index", stated.get("hook_point_head_index"))
    if head is not None:
        hook = f"{hook}, head {head}"
        module = ""
    return Foreign(
        "SAELens",
        model=hub_name(stated["model_name"]) if stated.get("model_name") else None,
        hook=None if is_module else hook or None,
        module=re.sub(r"\.(in|out)put$", "", module) or None,
        signal="input" if module.endswith(".input") else "output",
        context=stated.get("context_size"),
        prepend_bos=stated.get("prepend_bos"),
        l0=k,
        center_writing_weights=bool(is_centred and re.search(_WRITTEN, hook)),
    )
