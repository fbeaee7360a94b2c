"""The modules of a model that can be hooked."""

import dataclasses
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from sae_pipeline.config.activations import PIXELS, Site
from sae_pipeline.datasets.modalities import MODALITIES
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.adapter import Items, ModelSpec
from sae_pipeline.models.hooks import capture, channel_axis, output_tensor, run_checked
from sae_pipeline.models.loading import is_diffusion, load_adapter, native_resolution, with_model_needs
from sae_pipeline.models.positions import Layout

_TEXT_KEYS = {"vocab_size", "text_config"}


class Hookable(NamedTuple):
    module: str
    width: int
    shape: list[int]
    """Of one item's output."""
    type: str
    layers: tuple[int, ...] = ()
    """What the `*` in its name stands for."""


def list_sites(spec: ModelSpec) -> list[Hookable]:
    """Found by running the model on a made-up input. With no `kind`, it tries each that the model may take."""
    found: dict[str, Hookable] = {}
    problems = []
    spec = dataclasses.replace(spec, config=spec.config.model_copy(update={"inference_steps": 1}), weightless=True)
    for kind in [spec.kind] if spec.kind else _likely_kinds(spec):
        if kind == "prompts" and found:
            break
        size = (spec.resolution or native_resolution(spec) or 224) if MODALITIES[kind].has_pictures else None
        text = {"context": 8, "pad_id": 0}
        try:
            found |= _trace(with_model_needs(dataclasses.replace(spec, kind=kind, resolution=size, text=text)))
        except ConfigError as error:
            problems.append(error)
    if not found:
        raise problems[0] if problems else ConfigError(f"{spec.config.model} has no module that can be hooked.")
    return list(found.values())


def fold(sites: list[Hookable]) -> list[Hookable]:
    """Modules that differ only in one number become one, with `*` for it. The first number that serves is taken."""
    groups: dict[str, dict[int, Hookable]] = {}
    for site in sites:
        for pattern, number in _patterns(site.module):
            groups.setdefault(pattern, {})[number] = site
    folded = {}
    for site in sites:
        candidates = (pattern for pattern, _ in _patterns(site.module) if len(groups[pattern]) > 1)
        name = next((each for each in candidates if all(o[1:] == site[1:] for o in groups[each].values())), site.module)
        folded[name] = site._replace(module=name, layers=tuple(groups.get(name, ())))
    return list(folded.values())


def _patterns(module: str) -> list[tuple[str, int]]:
    steps = module.split(".")
    return [
        (".".join([*steps[:at], "*", *steps[at + 1 :]]), int(step)) for at, step in enumerate(steps) if step.isdigit()
    ]


def _likely_kinds(spec: ModelSpec) -> list[str]:
    if not spec.config.is_pretrained:
        if spec.config.model == PIXELS:
            return ["images"]
        return ["images", "text"]
    if is_diffusion(spec):
        return ["images", "prompts"]  # some schedulers cannot noise an image
    config = spec.pretrained.read_json("config.json") or {}
    if config.get("vision_config"):
        return ["text", "images"]
    return ["text" if _TEXT_KEYS & set(config) else "images"]


@torch.no_grad()
def _trace(spec: ModelSpec) -> dict[str, Hookable]:
    adapter = load_adapter(spec, "cpu")
    found = {}

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        tensor = output_tensor(module, next(iter(spec.config.sites.values())), kwargs, output)
        if name not in found and tensor is not None and tensor.is_floating_point() and tensor.ndim >= 2:
            width = tensor.shape[channel_axis(tensor.shape, Site(module=name))]
            found[name] = Hookable(name, width, list(tensor.shape[1:]), type(module).__name__)

    item = spec.modality.made_up_item(spec)
    modules = {name: module for name, module in adapter.module.named_modules() if name}
    with ExitStack() as hooks:
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        run_checked(adapter, Items.of(spec, [item], [0]))
    return {name: found[name] for name in modules if name in found}


def site_layouts(spec: ModelSpec) -> tuple[dict[str, Layout], int]:
    """Of the set's own sites, and the model's number of parameters. No pretrained weights are loaded."""
    config = spec.config
    moments = len(config.steps or ()) or config.inference_steps or 20
    short = config.model_copy(update={"inference_steps": 1, "steps": None})
    text = spec.modality.made_up_text_facts(context=8)
    spec = with_model_needs(dataclasses.replace(spec, config=short, text=text, weightless=True))
    adapter = load_adapter(spec, "cpu")
    count = 1 if spec.config.is_pretrained else spec.modality.probe_items
    items = Items.of(spec, [spec.modality.made_up_item(spec)] * count, list(range(count)))
    found = {
        name: Layout.of(adapter, name, each, items) for name, each in capture(adapter, spec.config.sites, items).items()
    }
    if spec.kind == "prompts":
        found = {name: dataclasses.replace(layout, timesteps=moments) for name, layout in found.items()}
    return found, adapter.parameter_count()
