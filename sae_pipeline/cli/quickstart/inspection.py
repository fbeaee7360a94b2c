"""The keys of the project that judges a checkpoint on the user's data."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sae_pipeline import api
from sae_pipeline.cli.quickstart.data import GivenData
from sae_pipeline.cli.quickstart.model import at_layers, blocks_of, chosen_layers, listed_layers, model_spec
from sae_pipeline.cli.quickstart.request import Request, seen_from, whole
from sae_pipeline.config.activations import Site
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.engine.hub.layouts import without_file
from sae_pipeline.engine.hub.sets import set_config
from sae_pipeline.engine.hub.urls import is_published
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.families import longest_text, transformers_config
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hub_name
from sae_pipeline.models.listing import list_sites
from sae_pipeline.models.provenance import Provenance, inputs_of, target_of

_NAME = "published"
_USUAL_CONTEXT = 128
_LONGEST_CONTEXT = 2048
_TOKENS_SPLICED = 16_384
"""About how many the evaluation runs through the whole model. Their logits take the most time and memory."""
_BY_HAND = "Write a project with `checkpoint`, starting from `sae-pipeline init`."
_KEYS_OF_ONE_KIND = {"roles": "chat", "prompt": "text"}


@dataclass
class Trained:
    """The rows that a checkpoint was trained on, as keys of a project file."""

    model: str
    site: Site
    target: Site | None
    dataset_keys: dict[str, Any]
    set_keys: dict[str, Any]


def inspection_settings(request: Request, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    data = GivenData(request.data, request.text)
    checkpoint, layers = _with_layers(request, data.config.kind)
    first = checkpoint.replace("*", str(layers[0])) if layers else checkpoint
    sae = api.load_sae(first, norm_scaling_factor=request.norm_scaling_factor)
    trained = _trained_on(sae, first, request, data.config.kind)
    if sae.wiring.is_cross_layer:
        layers = list(range(len(sae.wiring.encoders)))
    predicts = f", and predicts the {trained.target.signal} of {trained.target.module}" if trained.target else ""
    say(
        f"{first} has {sae.latents:,} latents. "
        f"It reads the {trained.site.signal} of {trained.site.module} in {trained.model}{predicts}."
    )

    # None of the data was trained on, so the evaluation may have half of the rows that the features need.
    dataset: dict[str, Any] = {"kind": data.config.kind, "path": seen_from(folder, request.data), "val_fraction": 0.5}
    dataset |= data.keys() | trained.dataset_keys
    set_keys = {"dataset": "data", "model": seen_from(folder, trained.model, may_be_a_name=True)} | trained.set_keys
    if request.max_tokens:
        dataset["max_tokens"] = whole(request.max_tokens)
    else:
        set_keys["max_rows"] = SaeConfig.model_fields["report_rows"].default

    named = {"site": trained.site} | ({"target": trained.target} if trained.target else {})
    sites = {name: _site_keys(site, layers[0] if layers[1:] else None, first) for name, site in named.items()}
    location = checkpoint if layers[1:] else first
    keys: dict[str, Any] = {"checkpoint": location if is_published(location) else seen_from(folder, location)}
    keys |= {"data": "model/site"} | ({"target": "model/target"} if trained.target else {})
    if sae.wiring.is_cross_layer:
        keys["cross_layer"] = True
    if request.norm_scaling_factor:
        keys["norm_scaling_factor"] = request.norm_scaling_factor
    if dataset.get("context", 0) * SaeConfig.model_fields["eval_items"].default > _TOKENS_SPLICED:
        keys["eval_items"] = _TOKENS_SPLICED // dataset["context"]
    return {
        "datasets": {"data": dataset},
        "activations": {"model": set_keys | at_layers(sites, layers or [0])},
        "saes": {_NAME: keys},
    }


def _with_layers(request: Request, kind: str) -> tuple[str, list[int]]:
    """The checkpoint with a `*` for the layer, and the layers. There are none for a single checkpoint."""
    checkpoint = without_file(str(request.checkpoint))
    if checkpoint.endswith("/layer_*") and set_config(checkpoint.removesuffix("/layer_*")):
        checkpoint = checkpoint.removesuffix("/layer_*")
    model = request.model
    if "*" not in checkpoint:
        config = set_config(checkpoint)
        if not config:
            if request.layers:
                raise ConfigError(f"--layers: {checkpoint} is for one layer. Write a `*` in place of its number.")
            return checkpoint, []
        checkpoint = f"{checkpoint.rstrip('/')}/layer_*"
        model = model or hub_name(str(config.get("model_name") or ""))
    if request.layers not in (None, "all"):
        return checkpoint, listed_layers(str(request.layers))
    if not model:
        raise ConfigError(f"{checkpoint} stands for several layers. Name them, as in --layers 6,12 or --layers 0-25.")
    _, blocks = blocks_of([site.module for site in list_sites(model_spec(model, kind, "inspect"))], model)
    return checkpoint, chosen_layers(request.layers, blocks, model)


def _trained_on(sae: Sae, location: str, request: Request, kind: str) -> Trained:
    if sae.wiring.kind == "crosscoder":
        raise ConfigError(f"{location} is {sae.wiring}, and `inspect` reads one site. {_BY_HAND}")
    name, source = next(iter(inputs_of(sae.metadata).items()), ("", None))
    if source:
        target = target_of(sae.metadata, name)
        trained = _from_own_record(source, sae.home.project_root, location, request, kind)
        trained.target = target.site if target else None
    else:
        trained = _from_foreign(
            Foreign.of(sae.metadata) or Foreign("sae-pipeline"), sae.wiring.widths[0], location, request, kind
        )
    if not sae.wiring.reconstructs and not trained.target:
        raise ConfigError(f"{location} is a transcoder, and names no site of {trained.model} to predict. {_BY_HAND}")
    return trained


def _from_foreign(foreign: Foreign, width: int, location: str, request: Request, kind: str) -> Trained:
    model = request.model or foreign.model
    if not model:
        raise ConfigError(f"{location} does not say which model it is for. Name that with --model.")
    if kind == "images":
        raise ConfigError(f"{request.data} is images, and {location} is for a language model. Give text or chats.")
    config = transformers_config(model_spec(model, kind, "inspect").pretrained)
    site = foreign.site(config.model_type)
    if not site:
        cause = f"is for {foreign.hook}, which is no known module of {model}" if foreign.hook else "names no site"
        raise ConfigError(f"{location} {cause}. {_BY_HAND} `sae-pipeline sites {model}` lists the modules.")
    set_keys = {}
    hidden_size = config.get_text_config().hidden_size
    if re.search("resid|mlp_out|attn_out|hook_in|normalized", foreign.hook or "") and width != hidden_size:
        raise ConfigError(f"{location} takes rows of width {width}, and {model} has {hidden_size}. Correct --model.")
    longest = min(longest_text(config) or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    dataset_keys: dict[str, Any] = {"context": min(foreign.context or _USUAL_CONTEXT, longest)}
    if foreign.prepend_bos is False and kind == "text":
        dataset_keys["prepend_bos"] = False
        set_keys["keep"] = "first"
    return Trained(model, site, foreign.target(config.model_type), dataset_keys, set_keys)


def _from_own_record(source: Provenance, root: Path, location: str, request: Request, kind: str) -> Trained:
    if source.kind == "prompts":
        raise ConfigError(f"{location} was trained on a diffusion model's prompts. {_BY_HAND}")
    if (source.kind == "images") != (kind == "images"):
        raise ConfigError(f"{request.data} is {kind}, and {location} was trained on {source.kind}. Give such data.")
    model = request.model
    set_keys = {
        key: value
        for key, value in source.policy.items()
        if value and key not in ("dtype", "sample_positions") and _KEYS_OF_ONE_KIND.get(key, kind) == kind
    }
    if not model and "@" in source.identity:
        model = source.model
        set_keys["revision"] = source.identity.rpartition("@")[2]
    elif not model:
        model = str(resolve_path(root, source.model))
        if not Path(model).is_dir():
            raise ConfigError(f"{location} was trained on {source.model}, which is not here. Name it with --model.")
    model_spec(model, kind, "inspect")  # refuses code in place of a model
    dataset_keys: dict[str, Any]
    if kind == "images":
        dataset_keys = {"resolutions": [source.resolution], "resize": source.resize or "bicubic"}
    else:
        dataset_keys = {"context": source.text["context"]}
        dataset_keys |= {"prepend_bos": False} if source.text.get("unframed") and kind == "text" else {}
    return Trained(model, source.site, None, dataset_keys, set_keys)


def _site_keys(site: Site, layer: int | None, location: str) -> str | dict[str, Any]:
    """With a `*` in place of that layer's number."""
    module = site.module
    if layer is not None:
        module, found = re.subn(rf"(?<=\.){layer}(?=\.|$)", "*", module, count=1)
        if not found:
            raise ConfigError(f"{location} is for {site.module}, which is not in layer {layer}. Put the `*` elsewhere.")
    keys = site.model_dump(exclude_defaults=True) | {"module": module}
    return keys if len(keys) > 1 else module
