"""The keys of the project that a request stands for."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sae_pipeline.cli.quickstart.data import GivenData
from sae_pipeline.cli.quickstart.model import at_layers, blocks_of, chosen_layers, model_spec
from sae_pipeline.cli.quickstart.pooled import default_model, last_states, sizes_for
from sae_pipeline.cli.quickstart.request import Request, seen_from, whole
from sae_pipeline.cli.quickstart.study import check_column, study_name
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import ModelSpec
from sae_pipeline.models.embedding import read_embedding
from sae_pipeline.models.hook_names import FAMILIES
from sae_pipeline.models.listing import Hookable, list_sites
from sae_pipeline.models.loading import native_resolution

_MLP_NAMES = ("mlp", "feed_forward", "ffn", "ff")


def project_settings(request: Request, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    data = GivenData(request.data, request.text, beside=request.by)
    if request.by:
        check_column(data, request.by)
        request = dataclasses.replace(request, model=request.model or default_model(data))
    if request.pooled and request.transcoders:
        raise ConfigError("--pooled: a transcoder works on single tokens. Leave out one of the two flags.")
    spec = model_spec(request.model, data.config.kind, request.command)
    kind = spec.kind
    listed = list_sites(spec)
    pattern, blocks = blocks_of([site.module for site in listed], request.model)
    layers = chosen_layers(request.layers or ("all" if request.transcoders else None), blocks, request.model)
    more = {} if kind == "prompts" else data.keys(request.label)
    column = f", in the column {more['text_field']!r}" if "text_field" in more else ""
    say(f"{request.data} is {kind}{column}. {request.model} has {len(blocks)} blocks, {pattern}.")

    dataset: dict[str, Any] = {"kind": kind, "path": seen_from(folder, request.data)} | more
    if kind == "images":
        dataset["resolutions"] = [native_resolution(spec) or 224]
    asked = {key: whole(value) for key, value in dataclasses.asdict(request).items() if value is not None}
    dataset |= {key: asked[key] for key in ("context", "max_tokens", "max_items") if key in asked}
    if request.tuned:
        models = {"base": request.model, "tuned": request.tuned}
    else:
        models = {"model": request.model}
    models = {name: seen_from(folder, model, may_be_a_name=True) for name, model in models.items()}
    name = "resid"
    sites = dict[str, Any](resid=pattern)
    sae: dict[str, Any] = {"data": "model/resid", "architecture": request.architecture or "topk"}
    if request.tuned:
        tuned = model_spec(request.tuned, kind, request.command)
        _check_alike(request, listed, list_sites(tuned), [pattern.replace("*", str(layer)) for layer in layers])
        if spec.modality.has_tokens:  # a base model has no chat template, and a run's checkpoint may have no tokenizer
            dataset["tokenizer"] = models["tuned" if tuned.pretrained.cached_json("tokenizer_config.json") else "base"]
        name = "diff"
        sae = {"crosscode": ["base/resid", "tuned/resid"]}
    elif request.transcoders:
        name = "mlp"
        sites = _mlp_sites(spec, {site.module for site in listed}, pattern, layers)
        sae = {"data": "model/mlp_in", "target": "model/mlp_out", "skip": True}
        sae["architecture"] = request.architecture or "batchtopk"
        if request.cross_layer:
            name = "clt"
            sae["cross_layer"] = True
            if len(layers) < 2:
                raise ConfigError("--cross-layer needs two or more layers. Leave out --layers, to take them all.")
    elif request.pooled:
        name = "topics"
        is_embedder = kind == "images" or (kind == "text" and read_embedding(spec.pretrained))
        is_at_end = is_embedder and not request.layers
        sites = {"pooled": last_states(listed, pattern.replace("*", str(blocks[-1]))) if is_at_end else pattern}
        sae = {"data": "model/pooled"} | sizes_for(data)
        sae["architecture"] = request.architecture or sae["architecture"]
    sae |= {} if request.cross_layer else {"on_new_data": "continue"}
    sae |= {key: asked[key] for key in ("latents", "k") if key in asked}
    set_keys: dict[str, str] = {key: str(asked[key]) for key in ("precision", "dtype") if key in asked}
    set_keys |= {"positions": "pooled"} if request.pooled else {}
    sets = {
        own: {"dataset": "data", "model": model, **at_layers(sites, layers), **set_keys}
        for own, model in models.items()
    }
    settings = {"datasets": {"data": dataset}, "activations": sets, "saes": {name: sae}}
    return settings | ({"studies": {study_name(request.by): {"sae": name, "by": request.by}}} if request.by else {})


def _mlp_sites(spec: ModelSpec, modules: set[str], pattern: str, layers: list[int]) -> dict[str, Any]:
    """The target is what the block adds to the residual stream, which in some families is after a further norm."""
    family = FAMILIES.get((spec.pretrained.read_json("config.json") or {}).get("model_type", ""))
    for read, predicted in [(family.mlp, family.mlp_out)] if family else zip(_MLP_NAMES, _MLP_NAMES, strict=True):
        if all(f"{pattern.replace('*', str(layer))}.{read}" in modules for layer in layers):
            return {"mlp_in": {"module": f"{pattern}.{read}", "signal": "input"}, "mlp_out": f"{pattern}.{predicted}"}
    raise ConfigError(
        f"--transcoders: the blocks of {spec.config.model} have no one module that is the MLP. Pick `data` and "
        "`target` from `sae-pipeline sites`, and use `sae-pipeline init`."
    )


def _check_alike(request: Request, base: list[Hookable], tuned: list[Hookable], modules: list[str]) -> None:
    widths = [{site.module: site.width for site in own} for own in (base, tuned)]
    for module in (module for module in modules if widths[0][module] != widths[1].get(module)):
        raise ConfigError(
            f"{module} has width {widths[0][module]} in {request.model}, and {widths[1].get(module, 'is not')} in "
            f"{request.tuned}. Give two models of one shape, or name each site in a project of `sae-pipeline init`."
        )
