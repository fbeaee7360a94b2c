"""Checkpoints: `cfg.json` and `sae_weights.safetensors`, in SAELens's layout."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sae_pipeline.config import user_code
from sae_pipeline.config.saes import Conventions, SaeConfig, Training
from sae_pipeline.dictionary.base import Home, Sae, new_sae
from sae_pipeline.dictionary.formats import (
    circuit_tracer,
    cross_layer,
    dictionary_learning,
    gemma_scope,
    gemma_scope_2,
    saelens,
    saelens_list,
    sparsify,
)
from sae_pipeline.dictionary.formats.saelens_metadata import saelens_metadata
from sae_pipeline.dictionary.formats.tensor_files import refuse_lfs_pointer, write_tensors
from sae_pipeline.dictionary.formats.weights import Weights, load_saelens_tensors
from sae_pipeline.dictionary.large_matrices import placeholder, wherever_it_fits
from sae_pipeline.dictionary.registry import BUILT_IN, architecture_class
from sae_pipeline.dictionary.wiring import Wiring
from sae_pipeline.engine.hub.layouts import SetLayer, is_cross_layer, layout_of, why_no_checkpoint
from sae_pipeline.errors import ConfigError, DataError, PipelineError, first_line

FORMAT = 3
"""The newest, for a cross-layer transcoder or `constant_norm_rescale`. Other SAEs have 1, or 2 with several sites."""
CONFIG = "cfg.json"
WEIGHTS = "sae_weights.safetensors"
_SHARED = ("encoder", "W_dec", "b_dec")
_AS_STATED = Conventions()


def opens_in_saelens(sae: Sae) -> bool:
    config = sae.config
    is_plain = config.architecture in BUILT_IN and not config.standardize and config.soft_cap is None
    if not is_plain or len(sae.wiring.decoders) > 1:
        return False
    form = sae.saelens_form()
    if form is None:
        return False
    return sae.wiring.reconstructs or (form[0], bool(config.skip)) in saelens.TRANSCODERS


def save_sae(sae: Sae, folder: Path) -> None:
    """Whatever SAELens would compute differently gets an architecture name that it refuses."""
    config = sae.config
    own = {name: tensor for name, tensor in sae.state_dict().items() if name not in _SHARED}
    name, tensors = (sae.saelens_form() if opens_in_saelens(sae) else None) or (
        f"sae_pipeline:{config.architecture}",
        own,
    )
    record = {"format": 1, "config": config.model_dump(mode="json", exclude_none=True), **sae.metadata}
    wiring = sae.wiring
    if wiring.is_paired:
        record |= {"format": 2, "widths": wiring.widths}
    if sae.rescales_rows:
        record["format"] = 3
    decoder = {"W_dec": sae.W_dec.data}
    if wiring.is_cross_layer:
        record |= {"format": 3, "layers": len(wiring.encoders)}
        decoder = {f"W_dec.{layer}": block for layer, block in enumerate(sae.decoder_triangle())}
    if not wiring.reconstructs and opens_in_saelens(sae):
        name = saelens.TRANSCODERS[name, bool(config.skip)]
        tensors |= {"W_skip": sae.W_skip} if config.skip else {}
    description = {
        "architecture": name,
        "d_in": sae.width,
        **({} if wiring.reconstructs else {"d_out": wiring.target_width}),
        "d_sae": sae.latents,
        **({"k": sae.k, "rescale_acts_by_decoder_norm": False} if name == "topk" else {}),
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": wiring.reconstructs,
        "normalize_activations": "constant_norm_rescale" if sae.rescales_rows else "none",
        # SAELens drops metadata that names no version of its own.
        "metadata": {"sae_lens_version": "6.0.0", **saelens_metadata(sae.metadata), "sae_pipeline": record},
    }
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / WEIGHTS, {"W_enc": sae.W_enc, **decoder, "b_dec": sae.b_dec, **tensors})
    (folder / CONFIG).write_text(json.dumps(description, indent=1, sort_keys=True) + "\n")


def stored_decoder(folder: Path, scratch: Path) -> Tensor:
    """`W_dec` of one of ours, without the code that its architecture may need. It is mapped, and so takes no memory.

    A cross-layer transcoder's has to be put together, which for a large one is done in the folder `scratch`.
    """
    tensors = load_file(folder / WEIGHTS)
    if "W_dec" in tensors:
        return tensors["W_dec"]
    blocks = [tensors[f"W_dec.{layer}"] for layer in range(len(tensors["source_scales"]))]
    decoder = wherever_it_fits(scratch)(len(blocks) * len(blocks[0]), blocks[0].shape[1])
    for rows, block in zip(decoder.chunk(len(blocks)), blocks, strict=True):
        rows[:, -block.shape[1] :] = block
    return decoder


def read_sae(
    folder: Path,
    project_root: Path,
    given: Conventions = _AS_STATED,
    location: str | None = None,
    *,
    named_code: Collection[str] = (),
    scratch: Path | None = None,
) -> Sae:
    """Opens ours, and other libraries'. `location` is its URL, if the folder is a download.

    A user's own architecture is imported only if it is in `named_code`.
    With a `scratch` folder, the encoder and decoder of one of ours are mapped from the disk, and not read.
    """
    location = location or str(folder.absolute())
    with _naming_damage(location):
        found = _read(folder, project_root, given, location, named_code, scratch)
        sae = found.as_sae(given, location) if isinstance(found, Weights) else found
    if not isinstance(found, Weights):
        for key in given.model_dump(include=set(Conventions.model_fields), exclude_none=True):
            raise ConfigError(f"{location} was saved by sae-pipeline, and takes raw rows as it is. Remove `{key}`.")
    return _checked(sae, location, Home(project_root, named_code))


def read_listed_sae(location: str, project_root: Path, given: Conventions = _AS_STATED) -> Sae:
    """Opens `saelens:RELEASE/SAE_ID`."""
    with _naming_damage(location):
        sae = saelens_list.read(location).as_sae(given, location)
    return _checked(sae, location, Home(project_root))


def _checked(sae: Sae, location: str, home: Home) -> Sae:
    for name, tensor in sae.state_dict().items():
        if _is_broken(name, tensor):
            raise DataError(f"{location}: {name} holds NaN or inf, as after a training that diverged. Use another.")
    sae.home = home
    return sae


def _is_broken(name: str, tensor: Tensor) -> bool:
    """A threshold may be infinite, for a latent that never fires."""
    if not tensor.is_floating_point() or tensor.sum().isfinite():
        return False
    return bool(tensor.isnan().any() if name == "threshold" else not tensor.isfinite().all())


@contextmanager
def _naming_damage(location: str) -> Iterator[None]:
    try:
        yield
    except PipelineError:
        raise
    except (
        SafetensorError,
        KeyError,
        RuntimeError,
        ValueError,
        TypeError,
        AttributeError,
        EOFError,
        BadZipFile,
    ) as error:
        if isinstance(error, KeyError):
            cause = f"it lacks {error}"
        else:
            cause = first_line(error)
        raise DataError(f"{location} is damaged or incomplete ({cause}). Copy or train it again.") from error


def _read(
    folder: Path,
    project_root: Path,
    given: Conventions,
    location: str,
    named_code: Collection[str],
    scratch: Path | None,
) -> Sae | Weights:
    if why := why_no_checkpoint(folder, location):
        raise DataError(why)
    if is_cross_layer(folder):
        return cross_layer.read(folder, location)
    if of_set := SetLayer.at(folder):
        return circuit_tracer.read(of_set, location)
    files = layout_of(folder)
    assert files
    for name in files:
        refuse_lfs_pointer(folder / name)
    if files[0] == dictionary_learning.WEIGHTS:
        return dictionary_learning.read(folder, location)
    if files[0] == gemma_scope.WEIGHTS:
        return gemma_scope.read(folder, location, has_target=isinstance(given, SaeConfig) and bool(given.target))
    if files[0] == gemma_scope_2.WEIGHTS:
        return gemma_scope_2.read(folder, location)
    description = json.loads((folder / CONFIG).read_bytes())
    tensors = load_file(folder / files[0])
    record = dict((description.get("metadata") or {}).get("sae_pipeline") or {})
    if not record:
        tensors = {name: tensor.float() for name, tensor in tensors.items()}
        if files[0] == WEIGHTS:
            return saelens.read(description, tensors, location)
        return sparsify.read(description, tensors, folder.absolute(), location)
    if record.pop("format") > FORMAT:
        raise DataError(f"{location} was written by a later release. Upgrade sae-pipeline.")
    config = Training.model_validate(record.pop("config"))
    user_code.check_named(config.architecture, named_code, location)
    widths = tuple(record.pop("widths", [description["d_in"]]))
    if "layers" in record:
        wiring = Wiring.cross_layer(record.pop("layers"), widths[0])
    elif "d_out" in description:
        wiring = Wiring.transcoder(*widths)
    else:
        wiring = Wiring.crosscoder(widths)
    architecture = architecture_class(config.architecture, project_root)
    sae = new_sae(architecture, wiring, config, allocate=placeholder if scratch else torch.zeros)
    sae.metadata = record
    if scratch:  # loading them below then copies nothing
        sae.encoder.data = tensors["W_enc"].T
        sae.W_dec.data = tensors["W_dec"] = stored_decoder(folder, scratch)
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("W_dec.")}
    elif wiring.is_cross_layer:
        for layer, block in enumerate(sae.decoder_triangle()):
            block.copy_(tensors.pop(f"W_dec.{layer}"))
        tensors["W_dec"] = sae.W_dec.data
    if description["architecture"].startswith("sae_pipeline:"):
        sae.load_state_dict({"encoder": tensors.pop("W_enc").T, **tensors})
    else:
        load_saelens_tensors(sae, tensors)
    return sae
