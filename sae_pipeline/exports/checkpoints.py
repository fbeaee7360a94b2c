"""Writing a checkpoint for another library."""

import json
from pathlib import Path

from sae_pipeline.errors import ConfigError
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.checkpoint import CONFIG, save_sae
from sae_pipeline.sae.foreign import SPARSIFY_WEIGHTS, sparsify_form
from sae_pipeline.sae.tensor_files import write_tensors


def export_checkpoint(sae: Sae, folder: Path, library: str) -> None:
    if (folder / CONFIG).exists():
        raise ConfigError(f"{folder} holds a checkpoint already. Choose another folder.")
    {"saelens": save_sae, "sparsify": _save_for_sparsify}[library](sae, folder)


def _save_for_sparsify(sae: Sae, folder: Path) -> None:
    description, tensors = sparsify_form(sae)
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / SPARSIFY_WEIGHTS, tensors)
    (folder / CONFIG).write_text(json.dumps(description, indent=1) + "\n")
