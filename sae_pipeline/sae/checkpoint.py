"""Checkpoints: `cfg.json` and `sae_weights.safetensors`, in SAELens's layout."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file

from sae_pipeline.config.saes import Training
from sae_pipeline.errors import DataError, first_line
from sae_pipeline.models.provenance import provenances
from sae_pipeline.sae import foreign
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.registry import BUILT_IN, architecture_class
from sae_pipeline.sae.tensor_files import write_tensors

FORMAT = 1
CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_SHARED = ("encoder", "W_dec", "b_dec")


def save_sae(sae: Sae, folder: Path) -> None:
    config = sae.config
    # Whatever SAELens would compute differently gets an architecture name that it refuses.
    expressible = config.architecture in BUILT_IN and not config.standardize and config.soft_cap is None
    own = {name: tensor for name, tensor in sae.state_dict().items() if name not in _SHARED}
    name, tensors = (sae.saelens_form() if expressible else None) or (f"sae_pipeline:{config.architecture}", own)
    record = {"format": FORMAT, "config": config.model_dump(mode="json", exclude_none=True), **sae.metadata}
    description = {
        "architecture": name,
        "d_in": sae.width,
        "d_sae": sae.latents,
        **({"k": sae.k, "rescale_acts_by_decoder_norm": False} if name == "topk" else {}),
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        # SAELens drops metadata that names no version of its own.
        "metadata": {"sae_lens_version": "6.0.0", **_saelens_metadata(sae.metadata), "sae_pipeline": record},
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / WEIGHTS, {"W_enc": sae.W_enc, "W_dec": sae.W_dec, "b_dec": sae.b_dec, **tensors})
    (folder / CONFIG).write_text(json.dumps(description, indent=1, sort_keys=True) + "\n")


def _saelens_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    if (first := next(iter(provenances(metadata).values()), None)) is None:
        return {}
    site = first.site
    hook = site.module if site.signal == "output" else f"{site.module}:{site.signal}"
    found: dict[str, Any] = {"model_name": first.model, "hook_name": hook}
    if "@" in first.identity:
        found["model_from_pretrained_kwargs"] = {"revision": first.identity.rpartition("@")[2]}
    if first.layout.class_is_last and not site.module.startswith("text_model."):  # which is CLIP's
        found |= {"model_class_name": "AutoModelForCausalLM", "prepend_bos": bool(first.text["prefix"])}
    return found | ({"context_size": first.text["context"]} if first.text else {})


def read_sae(folder: Path, project_root: Path) -> Sae:
    """Opens our checkpoints, and those of SAELens and sparsify."""
    weights = next((folder / name for name in (WEIGHTS, foreign.SPARSIFY_WEIGHTS) if (folder / name).is_file()), None)
    if weights is None or not (folder / CONFIG).is_file():
        raise DataError(f"{folder} is no checkpoint. Give a folder with {CONFIG} and {WEIGHTS} or sae.safetensors.")
    try:
        description, tensors = json.loads((folder / CONFIG).read_bytes()), load_file(weights)
        record = dict((description.get("metadata") or {}).get("sae_pipeline") or {})
        if not record:
            read = foreign.from_saelens if weights.name == WEIGHTS else foreign.from_sparsify
            return read(description, {name: tensor.float() for name, tensor in tensors.items()}, folder)
        if record.pop("format") > FORMAT:
            raise DataError(f"{folder} was written by a later release. Upgrade sae-pipeline.")
        config = Training.model_validate(record.pop("config"))
        sae = architecture_class(config.architecture, project_root)(description["d_in"], config)
        sae.metadata = record
        if description["architecture"].startswith("sae_pipeline:"):
            sae.load_state_dict({"encoder": tensors.pop("W_enc").T, **tensors})
        else:
            foreign.load_saelens_tensors(sae, tensors)
        return sae
    except (json.JSONDecodeError, SafetensorError, KeyError, RuntimeError) as error:
        raise DataError(f"{folder} is damaged or incomplete ({first_line(error)}). Copy or train it again.") from error
