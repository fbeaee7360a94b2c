"""The published dictionaries that SAELens lists, through its own loaders: `saelens:RELEASE/SAE_ID`."""

import pickle
from dataclasses import replace
from typing import Any

from sae_pipeline.dictionary.formats import saelens
from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.engine.hub.errors import explained
from sae_pipeline.engine.hub.urls import SAELENS
from sae_pipeline.errors import ConfigError, DataError, suggest

_CROSS_LAYER = "is one layer of a cross-layer transcoder, whose summed decoders predict no site of the model"
_REFUSED_LOADERS = {
    "temporal": "is a temporal SAE, whose codes depend on the earlier tokens too",
    "befond": "is a BeFOND model, which finds its codes by iteration and has no encoder",
    "mntss_clt_layer_transcoder": _CROSS_LAYER,
}


def why_refused(release: Any, sae_id: str) -> str | None:
    """What the list alone tells against an entry, so that nothing is downloaded in vain."""
    if release.conversion_func in _REFUSED_LOADERS:
        return _REFUSED_LOADERS[release.conversion_func]
    if release.saes_map[sae_id].startswith("clt/"):
        return _CROSS_LAYER
    if (release.config_overrides or {}).get("model_from_pretrained_kwargs", {}).get("fold_value_biases"):
        return "was trained with `fold_value_biases`, which gives rows that no Hugging Face model has"
    return None


def read(location: str) -> Weights:
    try:
        from sae_lens import SAE
        from sae_lens.loading.pretrained_saes_directory import get_pretrained_saes_directory
    except ImportError as error:
        raise ConfigError(f"{location} needs the `saelens` extra. Install it.") from error

    name, _, sae_id = location.removeprefix(SAELENS).partition("/")
    releases = get_pretrained_saes_directory()
    if name not in releases:
        raise ConfigError(f"{location}: SAELens lists no release {name!r}. {suggest(name, releases, most=5)}")
    release = releases[name]
    if sae_id not in release.saes_map:
        hint = suggest(sae_id, release.saes_map, most=5)
        raise ConfigError(f"{location}: {name} has no SAE {sae_id!r}. Write saelens:RELEASE/SAE_ID. {hint}")
    if why := why_refused(release, sae_id):
        fix = f"Open the whole of it from hf://{release.repo_id}" if why == _CROSS_LAYER else "Choose another"
        raise DataError(f"{location} {why}. {fix}.")

    try:
        loaded = SAE.from_pretrained(name, sae_id)
    except pickle.UnpicklingError as error:
        raise DataError(f"{location} holds more than tensors, and no pickle is run. Choose another.") from error
    except Exception as error:  # the HTTP clients have their own kinds
        why = explained(error, release.repo_id, "Check the network, and that SAELens is up to date.")
        raise DataError(f"{location}: SAELens could not load it from {release.repo_id}: {why}") from error

    weights = saelens.read(loaded.cfg.to_dict(), loaded.state_dict(), location)
    foreign = weights.foreign
    if "/" in release.model:  # some loaders drop the owner, or name the model that this one was tuned from
        foreign = replace(foreign, model=release.model)
    if not foreign.l0 and release.expected_l0[sae_id] > 0:
        foreign = replace(foreign, l0=release.expected_l0[sae_id])
    return replace(weights, foreign=foreign)
