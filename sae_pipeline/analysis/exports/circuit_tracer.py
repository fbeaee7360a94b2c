"""Writing a transcoder for each MLP, or a cross-layer transcoder, as circuit-tracer loads them.

It checks little of what it loads, so whatever it would compute differently is refused here.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML
from torch import Tensor

from sae_pipeline.analysis.exports.viewer_features import ViewerFeatures
from sae_pipeline.config.layers import inputs_and_targets
from sae_pipeline.config.paths import resolve_path
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import opens_in_saelens
from sae_pipeline.dictionary.formats.tensor_files import write_tensors
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError
from sae_pipeline.models.hook_names import FAMILIES, hook_of, lens_name
from sae_pipeline.models.provenance import Provenance, inputs_of, provenances, target_of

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
    viewer = ViewerFeatures(scratch)
    try:
        for name in names:
            sae = load(name)
            own = _layers_of(name, sae)
            layers += own
            if sae.wiring.is_cross_layer:
                _write_cross_layer(sae, scratch)
            else:
                write_tensors(scratch / f"layer_{own[0].number}.safetensors", _tensors(sae))
            features = sae.home.features()
            for block, layer in enumerate(own if features else ()):
                latents = sae.wiring.latents_of(range(block, block + 1), sae.latents)
                viewer.add_layer(
                    layer.number, name, features[latents], features.table["histogram"][latents].to_pylist()
                )
        _check_set(layers)
        viewer.finish()
        kind = "cross_layer_transcoder" if sae.wiring.is_cross_layer else "transcoder_set"
        config = {"model_kind": kind, "model_name": layers[0].model}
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


def _write_cross_layer(sae: Sae, folder: Path) -> None:
    blocks = sae.decoder_triangle()
    own = {"W_enc": sae.encoder, "b_enc": sae.b_enc, "b_dec": sae.b_dec}
    threshold = getattr(sae, "threshold", None)
    if threshold is not None:
        own["threshold"] = threshold.clamp(min=0)
    for layer, block in enumerate(blocks):
        tensors = {f"{name}_{layer}": tensor.chunk(len(blocks))[layer] for name, tensor in own.items()}
        write_tensors(folder / f"W_enc_{layer}.safetensors", tensors)
        decoder = block.unflatten(1, (len(blocks) - layer, -1))
        write_tensors(folder / f"W_dec_{layer}.safetensors", {f"W_dec_{layer}": decoder})


def _layers_of(name: str, sae: Sae) -> list[_Layer]:
    if sae.wiring.reconstructs:
        raise ConfigError(f"{name} is {sae.wiring}. Train transcoders, with `sae-pipeline train --transcoders`.")
    if sae.wiring.is_cross_layer and sae.config.skip:
        raise ConfigError(
            f"{name} has a skip, and circuit-tracer's files for a cross-layer transcoder have no place for one. "
            "Train it with `skip: false`, or use `sae-pipeline trace`."
        )
    if not sae.wiring.is_cross_layer and not opens_in_saelens(sae):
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
    known = provenances(sae.metadata)
    pairs = zip(*inputs_and_targets(sae.metadata["paired"][source]), strict=True)
    numbers = [_number_of(name, known[read_site], known[target_site], kind) for read_site, target_site in pairs]
    text = config.get("text_config", config)
    if "@" in read.identity:
        model = lens_name(read.model)
    else:
        model = str(resolve_path(sae.home.project_root, read.model))
    depth = text.get("num_hidden_layers") or text["n_layer"]
    return [_Layer(name, number, model, read.identity, depth, sae.latents, bool(sae.config.skip)) for number in numbers]


def _number_of(name: str, read: Provenance, target: Provenance, model_type: str) -> int:
    """The layer whose MLP goes from the one site to the other."""
    hooks = [hook_of(each.site, model_type) or "" for each in (read, target)]
    number = int(hooks[0].split(".")[1]) if hooks[0] else 0
    wanted = [f"blocks.{number}.{hook}" for hook in (INPUT_HOOK, OUTPUT_HOOK)]
    if hooks != wanted:
        sites = FAMILIES[model_type].sites(number)
        first, second = (sites[hook].module.replace(f".{number}.", ".*.") for hook in wanted)
        raise ConfigError(
            f"{name} predicts the {target.site.signal} of {target.site.module} from the {read.site.signal} of "
            f"{read.site.module}, and circuit-tracer would take it for its MLP. Train from "
            f"{{module: {first}, signal: input}} to {second}."
        )
    return number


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
