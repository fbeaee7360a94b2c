"""Writing one transcoder for each MLP as a set that circuit-tracer loads.

It checks little of what it loads, so whatever it would compute differently is refused here.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML
from torch import Tensor

from sae_pipeline.config.paths import resolve_path
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import opens_in_saelens
from sae_pipeline.dictionary.formats.tensor_files import write_tensors
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.hook_names import FAMILIES, hook_of, lens_name
from sae_pipeline.models.provenance import inputs_of, target_of

INPUT_HOOK = "mlp.hook_in"
OUTPUT_HOOK = "hook_mlp_out"


class _Layer(NamedTuple):
    name: str
    number: int
    model: str
    identity: str
    depth: int
    """The model's number of layers."""
    latents: int
    skip: bool


def export_set(names: Sequence[str], load: Callable[[str], Sae], folder: Path) -> str:
    """Returns the model's name there. One transcoder is in memory at a time, and the folder appears only when whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise ConfigError(f"{folder} exists already, and circuit-tracer would read every layer in it. Choose another.")
    scratch = durable.sibling(folder.absolute())
    layers = []
    scratch.mkdir(parents=True)
    try:
        for name in names:
            sae = load(name)
            layers.append(_layer_of(name, sae))
            write_tensors(scratch / f"layer_{layers[-1].number}.safetensors", _tensors(sae))
        _check_set(layers)
        config = {"model_kind": "transcoder_set", "model_name": layers[0].model}
        YAML().dump(
            config | {"feature_input_hook": INPUT_HOOK, "feature_output_hook": OUTPUT_HOOK}, scratch / "config.yaml"
        )
        scratch.replace(folder)
    finally:
        durable.remove(scratch)
    return layers[0].model


def _tensors(sae: Sae) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {"W_enc": sae.encoder, "W_dec": sae.W_dec, "b_enc": sae.b_enc, "b_dec": sae.b_dec}
    threshold = getattr(sae, "threshold", None)
    if threshold is not None:
        tensors["activation_function.threshold"] = threshold.clamp(min=0)  # it has no ReLU beside its threshold
    return tensors | ({"W_skip": sae.W_skip} if sae.config.skip else {})


def _layer_of(name: str, sae: Sae) -> _Layer:
    if sae.wiring.reconstructs:
        raise ConfigError(f"{name} is {sae.wiring}. Train transcoders, with `sae-pipeline train --transcoders`.")
    if not opens_in_saelens(sae):
        what = "`soft_cap`" if sae.config.soft_cap else f"`architecture: {sae.config.architecture}`"
        raise ConfigError(
            f"{name} has {what}, which circuit-tracer would take for a ReLU or a threshold without a word. Train with "
            "`architecture: batchtopk`, matryoshka, jumprelu or relu, and no `soft_cap`."
        )
    source, read = next(iter(inputs_of(sae.metadata).items()), ("", None))
    target = target_of(sae.metadata, source)
    spec = read.spec(sae.home.project_root) if read and target else None
    if not read or not target or not spec or not spec.config.is_pretrained:
        raise ConfigError(f"{name} has no record of two sites in one pretrained model. Train or judge it on such rows.")
    if not read.text or read.policy["positions"] != "tokens":
        raise ConfigError(f"{name} was not trained on each token of a text. Train it with `positions: tokens`.")
    config = spec.pretrained.read_json("config.json") or {}
    kind = config.get("model_type")
    if kind not in FAMILIES:
        raise ConfigError(
            f"{name}: circuit-tracer's hooks are not known for a {kind} model. Use one of {', '.join(FAMILIES)}."
        )
    hooks = [hook_of(each.site, kind) or "" for each in (read, target)]
    number = int(hooks[0].split(".")[1]) if hooks[0] else 0
    wanted = [f"blocks.{number}.{hook}" for hook in (INPUT_HOOK, OUTPUT_HOOK)]
    if hooks != wanted:
        first, second = (FAMILIES[kind].sites(number)[hook].module.replace(f".{number}.", ".*.") for hook in wanted)
        raise ConfigError(
            f"{name} predicts the {target.site.signal} of {target.site.module} from the {read.site.signal} of "
            f"{read.site.module}, and circuit-tracer would take it for its MLP. Train from "
            f"{{module: {first}, signal: input}} to {second}."
        )
    text = config.get("text_config", config)
    if "@" in read.identity:
        model = lens_name(read.model)
    else:
        model = str(resolve_path(sae.home.project_root, read.model))
    depth = text.get("num_hidden_layers") or text["n_layer"]
    return _Layer(name, number, model, read.identity, depth, sae.latents, bool(sae.config.skip))


def _check_set(layers: list[_Layer]) -> None:
    first = layers[0]
    by_number = dict[int, _Layer]()
    for layer in layers:
        other = by_number.setdefault(layer.number, layer)
        if other is not layer:
            pattern = layer.name.replace(f"__layer{layer.number}", "__layer*")
            raise ConfigError(
                f"{other.name} and {layer.name} are both for layer {layer.number}. Name one set, such as '{pattern}'."
            )
        for field, what in {"identity": "model", "latents": "`latents`", "skip": "`skip`"}.items():
            if getattr(layer, field) != getattr(first, field):
                raise ConfigError(
                    f"{first.name} and {layer.name} differ in their {what}, and circuit-tracer has one for all layers. "
                    "Give them the same, and build the project."
                )
    missing = [number for number in range(first.depth) if number not in by_number]
    if missing:
        raise ConfigError(
            f"There is no transcoder for layer {missing[0]}, and circuit-tracer needs one for each of the "
            f"{first.depth}. Set `layers: 0-{first.depth - 1}`, and export the name that stands for all of them."
        )
