"""Which files make a checkpoint, in each library's layout. It reads no weights."""

import json
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from sae_pipeline.errors import DataError, first_line

LAYOUTS = (
    ("sae_weights.safetensors", "cfg.json"),  # ours and SAELens's
    ("sae.safetensors", "cfg.json"),  # sparsify
    ("ae.pt", "config.json"),  # dictionary_learning
    ("params.npz",),  # Gemma Scope
    ("params.safetensors",),  # Gemma Scope 2
)
"""A checkpoint's files, with the weights first."""
CHECKPOINT_FILES = {name for names in LAYOUTS for name in names}
SET_CONFIG = "config.yaml"
"""It marks a folder as one of circuit-tracer's sets, which has a transcoder for each layer."""
CROSS_LAYER_FILES = ("W_enc_*.safetensors", "W_dec_*.safetensors", "params_layer_*.safetensors")
"""circuit-tracer's and Gemma Scope 2's, with the layer in place of the star."""
_SEED = re.compile(r"seed\d+")


def without_file(location: str) -> str:
    """People also name a checkpoint by one of its files."""
    folder, _, name = location.rpartition("/")
    if name in CHECKPOINT_FILES or name == SET_CONFIG:
        return folder
    if re.fullmatch(r"layer_(\d+|\*)\.safetensors", name):
        return location.removesuffix(".safetensors")
    return location


def is_checkpoint_file(name: str) -> bool:
    return name in CHECKPOINT_FILES or any(fnmatchcase(name, pattern) for pattern in CROSS_LAYER_FILES)


def layout_of(folder: Path) -> tuple[str, ...] | None:
    return next((names for names in LAYOUTS if all((folder / name).is_file() for name in names)), None)


def sparsify_module_folder(folder: Path) -> Path:
    """The folder that is named after the module. With several seeds, each has a subfolder of it."""
    return folder.parent if _SEED.fullmatch(folder.name) else folder


def sparsify_run_config(folder: Path) -> Path:
    """Where the run that saved this folder has its settings."""
    return sparsify_module_folder(folder).parent / "config.json"


def read_if_present(file: Path) -> dict[str, Any]:
    """The keys of a JSON or YAML file that a checkpoint may lack."""
    if not file.is_file():
        return {}
    try:
        keys = YAML(typ="safe").load(file) if file.name == SET_CONFIG else json.loads(file.read_bytes())
    except (ValueError, YAMLError) as error:
        raise DataError(f"{file} is damaged ({first_line(error)}). Copy it again.") from error
    return keys if isinstance(keys, dict) else {}


def is_transcoder_set(folder: Path) -> bool:
    return not layout_of(folder) and read_if_present(folder / SET_CONFIG).get("model_kind") == "transcoder_set"


@dataclass(frozen=True)
class SetLayer:
    """One transcoder of a set, which is named as `SET/layer_12`."""

    folder: Path
    layer: int
    config: dict[str, Any]

    @classmethod
    def at(cls, path: Path) -> Self | None:
        name = re.fullmatch(r"layer_(\d+)", path.name)
        if not name or not is_transcoder_set(path.parent):
            return None
        return cls(path.parent, int(name[1]), read_if_present(path.parent / SET_CONFIG))

    @property
    def entry(self) -> str:
        """Its file within the set, or the `hf://` URL that the config lists in place of one."""
        listed = self.config.get("transcoders") or []
        return str(listed[self.layer]) if self.layer < len(listed) else f"layer_{self.layer}.safetensors"

    def weights(self) -> Path | str | None:
        """Its file or URL. None if the set has no such layer."""
        if self.entry.startswith("hf://"):
            return self.entry
        file = self.folder / self.entry
        return file if file.is_file() else None


def local_parts(path: Path) -> dict[str, Path]:
    """The folders and files that decide what a checkpoint computes, each under a label."""
    layer = SetLayer.at(path)
    if layer:
        weights = layer.weights()
        return {"config": layer.folder / SET_CONFIG} | ({"weights": weights} if isinstance(weights, Path) else {})
    if is_cross_layer(path) and (path / SET_CONFIG).exists():
        return {"": path, "config": path / SET_CONFIG}
    run = sparsify_run_config(path)
    if (path / "sae.safetensors").exists() and read_if_present(run).get("transcode"):
        return {"": path, "run": run}
    return {"": path}


def why_no_checkpoint(path: Path, location: str) -> str | None:
    """The cause and the fix, or None if it is one. `location` is how the user named it."""
    if layout_of(path) or is_cross_layer(path):
        return None
    layer = SetLayer.at(path)
    if layer:
        if layer.weights():
            return None
        return f"{location}: that set has no file for layer {layer.layer}. Name another layer, or copy the set again."
    if is_transcoder_set(path):
        return (
            f"{location} is a set with a transcoder for each layer. Name one, as in {location}/layer_0, "
            f"or write {location}/layer_* for sites with `layers`."
        )
    if not path.is_dir() and is_cross_layer(path.parent):
        return f"{location} is part of a cross-layer transcoder, which opens only as a whole. Give its folder."
    if _is_gemma_scope_crosscoder(path):
        return f"{location} is one of Gemma Scope 2's crosscoders, which cannot be opened. Give an SAE or a transcoder."
    in_words = ", or ".join(" and ".join(names) for names in LAYOUTS)
    return f"{location} is no checkpoint. Give a folder with {in_words}."


def is_cross_layer(folder: Path) -> bool:
    """Whether it holds a cross-layer transcoder of circuit-tracer or of Gemma Scope 2."""
    if read_if_present(folder / SET_CONFIG).get("model_kind") == "cross_layer_transcoder":
        return True
    return (folder / "params_layer_0.safetensors").is_file() and not _is_gemma_scope_crosscoder(folder)


def _is_gemma_scope_crosscoder(folder: Path) -> bool:
    """Its files have the same names as a cross-layer transcoder's."""
    stated = read_if_present(folder / "config.json").get("type")
    return bool(stated == "crosscoder" or (not stated and folder.parent.name.startswith("crosscoder")))
