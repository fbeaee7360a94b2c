"""Looking into an earlier release's activations for wrong rows, or rows on the wrong side of the split."""

import re
from typing import Any, cast

import numpy as np

from sae_pipeline.activations.details import MemmapDetails, SetDetails
from sae_pipeline.activations.imports.array_files import find_array
from sae_pipeline.activations.imports.copies import item_hashes, originals
from sae_pipeline.activations.imports.tars import published_holdout
from sae_pipeline.activations.storage.memmaps import STATS
from sae_pipeline.activations.storage.moments import Moments
from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.imported_sets import ArraySet, ShardSet
from sae_pipeline.config.project import Project
from sae_pipeline.engine.hub.pretrained import Pretrained
from sae_pipeline.engine.store import units
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.origins import Origins
from sae_pipeline.engine.store.segments import load_table
from sae_pipeline.engine.store.store import Store
from sae_pipeline.models.embedding import read_embedding
from sae_pipeline.models.pixels import pixel_map

_JOINT_BLOCK = re.compile(r"(transformer\.)?(single_)?transformer_blocks\.\d+")
_MOST_ROUNDING = 0.001
"""Rounding that is less than this share of the rows' variance is no reason to train again."""
_MOST_LEAKED = 0.01
"""Nor is a leak of less than this share of the held-out items."""
_ITEMS_AT_ONCE = 4096


def set_fault(shards: Artifact, project: Project, name: str) -> str | None:
    config = cast(HarvestedSet | ShardSet, project.activations[name])
    for site, facts in SetDetails.of(shards).sites.items():
        memmap = Store(project.store_path).current(f"memmaps/{name}/{site}")
        if config.dtype == "auto" and memmap and _is_rounded_away(memmap):
            return f"stored {site} in float16, which rounds much of its variance away"
        if isinstance(config, ShardSet):
            fault = _trained_on_holdout(shards, site, config)
        else:
            fault = _wrong_signal(facts.source, config, project) if config.is_pretrained else None
        if fault:
            return fault
    return None


def _is_rounded_away(memmap: Artifact) -> bool:
    if MemmapDetails.of(memmap).dtype != "float16" or memmap.fault(STATS, deep=True):
        return False
    moments = Moments.from_array(np.load(memmap.folder / STATS))
    gaps = np.spacing(np.abs(moments.mean).astype(np.float16)).astype(np.float64)
    varies = moments.variance > 0
    return bool((gaps[varies] ** 2 / 12).sum() > _MOST_ROUNDING * moments.variance.sum())


def _trained_on_holdout(shards: Artifact, site: str, config: ShardSet) -> str | None:
    origins = Origins(shards, site)
    is_training = load_table(shards, site)["split"] == units.TRAIN
    trained_on = {origins.paths[number] for number in np.unique(origins.table["file"][is_training])}
    leaked = sorted(trained_on & published_holdout(origins.paths, config.val_fraction))
    if not leaked:
        return None
    return f"trained on {leaked[0]}, which is held out"


def _wrong_signal(source: dict[str, Any], config: HarvestedSet, project: Project) -> str | None:
    where = f"activations.{source['set']}.model"
    site = source["site"]
    model = Pretrained.of(config.model, source["identity"], project.path(config.model), where)
    could_be_joint = source["kind"] == "prompts" and _JOINT_BLOCK.fullmatch(site["module"])
    if could_be_joint and "stream" not in site and site["signal"] != "input":
        if "joint_attention_dim" in (model.cached_json("transformer/config.json") or {}):
            return f"took the rows of {site['module']} from the text's stream, and not the image's"
    elif source["kind"] == "text" and config.positions == "pooled":
        if read_embedding(model):
            return "did not pool as the sentence embedder does"
    elif source["kind"] == "images" and not config.states_pixels:
        is_diffusion = "_class_name" in (model.read_json("config.json", "model_index.json") or {})
        if not is_diffusion and pixel_map(model):
            return "applied only the mean and deviation of the model's preprocessor, which does more"
    return None


def array_fault(memmap: Artifact, project: Project) -> str | None:
    _, name, site = memmap.manifest.key.split("/")
    source = cast(ArraySet, project.activations[name]).arrays[site]
    array = find_array(project.path(source.path), source.tensor).map()
    hashes = np.empty(len(array), np.uint64)
    for start in range(0, len(array), _ITEMS_AT_ONCE):
        items = array[start : start + _ITEMS_AT_ONCE]
        hashes[start : start + len(items)] = np.fromiter(item_hashes(items), np.uint64)
    firsts = Origins(memmap).table["item"]
    order = np.argsort(firsts)
    is_held_out = np.repeat(load_table(memmap)["split"][order] == units.VAL, np.diff([*firsts[order], len(array)]))
    original = originals(hashes)
    leaked = np.isin(original[is_held_out], original[~is_held_out])
    if leaked.any() and leaked.mean() > _MOST_LEAKED:
        return f"trained on copies of {leaked.mean():.0%} of its held-out rows"
    return None
