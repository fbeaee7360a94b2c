"""Writing a checkpoint for another library."""

import json
import os
from pathlib import Path

from sae_pipeline.config.paths import resolve_path
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats import sparsify
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS, opens_in_saelens, save_sae
from sae_pipeline.dictionary.formats.saelens_metadata import saelens_metadata, site_names
from sae_pipeline.dictionary.formats.tensor_files import write_tensors
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.provenance import provenances


def export_checkpoint(sae: Sae, folder: Path, library: str) -> str | None:
    """Returns what the library will not be able to do with it."""
    for name in (CONFIG, WEIGHTS, sparsify.WEIGHTS):
        if os.path.lexists(folder / name):
            raise ConfigError(f"{folder} holds a checkpoint's {name} already. Choose another folder.")
    if library == "sparsify":
        description, tensors = sparsify.sparsify_form(sae)
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(folder / sparsify.WEIGHTS, tensors)
        (folder / CONFIG).write_text(json.dumps(description, indent=1) + "\n")
        return None
    limit = prepare_for_saelens(sae)
    for name, source in provenances(sae.metadata).items():  # the copy lies outside the project
        record = sae.metadata["sources"][name]
        for keys, key in ((record, "model"), (record["text"], "tokenizer")):
            if source.spec(sae.home.project_root).config.is_pretrained and key in keys:
                path = resolve_path(sae.home.project_root, keys[key])
                keys[key] = str(path) if path.is_dir() else keys[key]
    save_sae(sae, folder)
    return limit


def prepare_for_saelens(sae: Sae) -> str | None:
    """Names its site, if the checkpoint does not. Returns what SAELens will not be able to do with it."""
    if not opens_in_saelens(sae):
        if sae.wiring.is_cross_layer:
            return "SAELens cannot load it, since it has no cross-layer transcoders. Use --format circuit-tracer."
        if not sae.wiring.reconstructs:
            return "SAELens cannot load it, since its transcoders have only thresholds or a ReLU, and no `soft_cap`."
        return "SAELens cannot load it, since it has no such architecture, `standardize` or `soft_cap`."
    try:
        if not sae.metadata.get("site_names") and (names := site_names(sae.metadata, sae.home.project_root)):
            sae.metadata["site_names"] = names
    except ConfigError:
        return "SAELens loads its weights, but will not find its site, since the model's config could not be read."
    if "model_class_name" not in saelens_metadata(sae.metadata):
        return "SAELens loads its weights, but has no hook for its model and site."
    return None
