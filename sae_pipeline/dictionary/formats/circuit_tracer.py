"""One layer of circuit-tracer's transcoder sets: `config.yaml`, with `layer_N.safetensors` or a list of files."""

from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from sae_pipeline.dictionary.formats import gemma_scope, gemma_scope_2
from sae_pipeline.dictionary.formats.tensor_files import refuse_lfs_pointer
from sae_pipeline.dictionary.formats.weights import Weights
from sae_pipeline.engine.hub.layouts import SetLayer
from sae_pipeline.engine.hub.urls import HubAddress, HubUrl
from sae_pipeline.errors import DataError
from sae_pipeline.models.foreign import Foreign
from sae_pipeline.models.hook_names import hub_name


def read(layer: SetLayer, location: str) -> Weights:
    config = layer.config
    file = layer.weights()
    assert file
    tensors = _read_tensors(file if isinstance(file, Path) else download_listed(file, location))
    activation = config.get("activation")
    if activation not in (None, "relu", "jump_relu", "jumprelu", "topk"):
        raise DataError(
            f"{location} has `activation: {activation}`, which cannot be opened. Give one with ReLU, JumpReLU or TopK."
        )
    if activation == "topk":
        architecture = "topk"
    else:
        architecture = "jumprelu" if "threshold" in tensors else "standard"
    check_thresholds(tensors, location)
    return Weights(architecture, tensors, stated(config, layer.layer), subtracts_bias=False, is_transcoder=True)


def check_thresholds(tensors: dict[str, Tensor], location: str) -> None:
    if "threshold" in tensors and tensors["threshold"].min() < 0:
        raise DataError(
            f"{location} has thresholds below zero, so circuit-tracer gives it negative codes, which cannot be opened. "
            "Raise them to zero, and save it again."
        )


def stated(config: dict[str, Any], layer: int) -> Foreign:
    return Foreign(
        "circuit-tracer",
        model=hub_name(config["model_name"]) if config.get("model_name") else None,
        hook=f"blocks.{layer}.{config['feature_input_hook']}",
        target_hook=f"blocks.{layer}.{config['feature_output_hook']}",
        l0=config["k"] if config.get("activation") == "topk" else None,
    )


def download_listed(listed: str, location: str) -> Path:
    """Its URLs have the revision at the end, as in `hf://owner/repository/file?revision=main`."""
    url, _, revision = listed.partition("?revision=")
    address = HubAddress.parse(url)
    if address and not address.kind:
        inner = Path(address.rest.strip("/"))
        file = HubUrl(address.name, None, "", location).fetch([inner], revision or address.revision) / inner
        if file.is_file():
            return file
    raise DataError(f"{location}: config.yaml lists {listed}, and the hub has no such file. Correct that line.")


def _read_tensors(file: Path) -> dict[str, Tensor]:
    """Under SAELens's names. A set may list Gemma Scope's files."""
    refuse_lfs_pointer(file)
    if file.suffix == ".npz":
        return gemma_scope.read_tensors(file)
    with safe_open(file, "pt") as opened:
        names = opened.keys()
    if "w_enc" in names:
        return gemma_scope_2.read_tensors(file)
    tensors = {name.removeprefix("activation_function."): each.float() for name, each in load_file(file).items()}
    return tensors | {"W_enc": tensors["W_enc"].T}
