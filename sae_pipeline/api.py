"""The public functions that span several layers. Each imports what it needs when it is called."""

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae_pipeline.errors import ConfigError

if TYPE_CHECKING:
    import dagster
    import torch

    from sae_pipeline.analysis.circuits.tracer import Prompt
    from sae_pipeline.analysis.features.reader import Features
    from sae_pipeline.dictionary.base import Sae
    from sae_pipeline.engine.copies.cache import PushedAsset
    from sae_pipeline.engine.store.manifest import Manifest
    from sae_pipeline.engine.store.store import Store
    from sae_pipeline.web.circuit import Circuit

PathLike = str | os.PathLike[str]


def build(
    project: PathLike | None = None,
    select: str | Sequence[str] = "*",
    *,
    device: "str | torch.device | None" = None,
    workers: int = 0,
    force: bool = False,
) -> dict[str, Path]:
    """Materializes the selected assets in this process, and returns their paths by key. Raises on failure."""
    from sae_pipeline.config.finding import current_project
    from sae_pipeline.orchestration.assembly import run_in_process
    from sae_pipeline.stages import pipeline_of

    selection = select if isinstance(select, str) else ",".join(select)
    return run_in_process(
        pipeline_of(current_project(project)), selection, str(device) if device else None, workers, force
    )


def load_definitions(project: PathLike | None = None, key_prefix: str | Sequence[str] = ()) -> "dagster.Definitions":
    """A project's assets, job, schedule, sensor and resources, for `dagster.Definitions.merge`."""
    from sae_pipeline.config.finding import current_project
    from sae_pipeline.orchestration.assembly import project_definitions
    from sae_pipeline.stages import pipeline_of

    if key_prefix and isinstance(key_prefix, str):
        prefix = key_prefix.split("/")
    else:
        prefix = list(key_prefix)
    return project_definitions(pipeline_of(current_project(project)), prefix)


def load_sae(
    path: PathLike,
    device: "str | torch.device" = "cpu",
    *,
    norm_scaling_factor: float | None = None,
    center_writing_weights: bool | None = None,
    trust: str | Sequence[str] = (),
) -> "Sae":
    """Opens a checkpoint, frozen, as a module that takes raw activations.

    `path` is a folder, an `hf://` URL, `saelens:RELEASE/SAE_ID`, or `URL/saes/NAME` of a store that was pushed.
    The checkpoint may be ours, SAELens's, sparsify's, dictionary_learning's, Gemma Scope's or circuit-tracer's.
    Two keywords give what another library's does not state.
    `trust` has each `module:name` that it may import, beside those that the project file names.
    """
    from sae_pipeline.analysis.inference.attach import attach
    from sae_pipeline.config.loading import parse_section
    from sae_pipeline.config.saes import Conventions
    from sae_pipeline.dictionary.formats.checkpoint import read_listed_sae, read_sae
    from sae_pipeline.engine.copies.cache import PushedAsset
    from sae_pipeline.engine.hub.layouts import without_file
    from sae_pipeline.engine.hub.urls import SAELENS, HubUrl
    from sae_pipeline.engine.store.artifact import Artifact
    from sae_pipeline.engine.store.manifest import MANIFEST
    from sae_pipeline.engine.torch_state import torch_defaults

    stated = {"norm_scaling_factor": norm_scaling_factor, "center_writing_weights": center_writing_weights}
    given = parse_section(Conventions, stated, "load_sae")
    if str(path).startswith(SAELENS):
        with torch_defaults():
            sae = read_listed_sae(str(path), Path.cwd(), given)
        sae.home = replace(sae.home, attach=attach)
        return sae.eval().to(device)
    url = HubUrl.parse(str(path), "load_sae")
    pushed = PushedAsset.at(str(path), "saes")
    if url:
        folder = url.download(url.revision)
    elif pushed:
        folder = pushed.fetch("saes")
    else:
        folder = Path(without_file(str(path))).expanduser()
    artifact = Artifact(folder).expect("saes") if (folder / MANIFEST).exists() else None
    if artifact:
        folder = artifact.folder
        for name in ("cfg.json", "sae_weights.safetensors"):
            artifact.checked(name)
    root, named_code = _project_of(folder, is_download=bool(url or pushed))
    named_code += [trust] if isinstance(trust, str) else trust
    with torch_defaults():
        sae = read_sae(folder, root, given, str(path) if url else None, named_code=named_code)
    find_features = partial(_features_of, folder, artifact.manifest, pushed) if artifact else None
    sae.home = replace(sae.home, find_features=find_features, attach=attach)
    trained_with = sae.metadata.get("code")
    if trained_with:
        from sae_pipeline.engine.identities import Identities

        name = sae.config.architecture
        if Identities.under(root).code(name) != trained_with:
            message = f"{name} has been edited since {path} was trained, so it may compute something else."
            warnings.warn(f"{message} Restore that code, or train again.", stacklevel=2)
    return sae.requires_grad_(False).eval().to(device)


def trace(
    transcoders: "PathLike | Sae | Sequence[PathLike | Sae]",
    prompt: "Prompt | Sequence[Prompt]",
    target: str | int | Sequence[str | int] | None = None,
    *,
    model: "torch.nn.Module | None" = None,
    device: "str | torch.device" = "cpu",
) -> "Circuit":
    """The attribution graph of a prompt's next token, checked in the real model.

    `transcoders` is a cross-layer transcoder, the name of a set with one for each layer, or a list of those.
    For a list of prompts, it gives the circuit that they share. `target` is a token, in place of the likeliest.
    """
    from sae_pipeline.analysis.circuits.tracer import Tracer
    from sae_pipeline.dictionary.base import Sae
    from sae_pipeline.engine.hub.sets import members_of
    from sae_pipeline.engine.torch_state import torch_defaults
    from sae_pipeline.web.circuit import Circuit

    saes = {}
    for number, given in enumerate(transcoders if isinstance(transcoders, list | tuple) else [transcoders]):
        if isinstance(given, Sae):
            saes[f"transcoder {number}"] = given
        else:
            saes |= {location: load_sae(location, device) for location in members_of(str(given))}
    if not saes:
        raise ConfigError("trace() was given no transcoders. Give a name, or a list with one for each layer.")
    is_one = isinstance(prompt, str) or (len(prompt) > 0 and isinstance(prompt[0], dict))
    prompts: Any = [prompt] if is_one else list(prompt)
    targets: Any = []
    if isinstance(target, list | tuple):
        targets = target
    elif target is not None:
        targets = [target]
    with torch_defaults():
        return Circuit.of(Tracer(saes, model).trace(prompts, targets))


def _project_of(checkpoint: Path, *, is_download: bool) -> tuple[Path, list[str]]:
    """The folder of the checkpoint's project, or else of the current one, and the code that their files name."""
    from sae_pipeline.config.finding import find_project
    from sae_pipeline.config.loading import load_project
    from sae_pipeline.engine.store.store import project_root_of, store_of

    store = None if is_download else store_of(checkpoint)
    if store and not any(map(checkpoint.resolve().is_relative_to, _checkpoint_folders(store))):
        store = None
    root = project_root_of(checkpoint) if store else Path.cwd()
    files = [*(store.project_files() if store else ()), root / "sae.yaml"]
    with suppress(ConfigError):
        files += filter(None, [find_project()])
    named: list[str] = []
    for file in {file.resolve() for file in files}:
        if not file.is_relative_to(checkpoint.resolve()):  # or it came with the checkpoint
            with suppress(ConfigError):  # a project file that is being edited names nothing
                named += load_project(file).named_code()
    return root, named


def _checkpoint_folders(store: "Store") -> list[Path]:
    return [store.versions("saes").resolve(), store.path("saes").resolve()]


def _features_of(folder: Path, checkpoint: "Manifest", pushed: "PushedAsset | None") -> "Features | None":
    """Those of that very version, if they are built."""
    from sae_pipeline.analysis.features.reader import open_features
    from sae_pipeline.engine.store.store import store_of
    from sae_pipeline.stages.saes.as_parent import version_of

    if pushed:
        pushed.fetch("features", ["labels"], is_required=False)
    store = store_of(folder)
    wanted = version_of(checkpoint)
    versions = store.readable_versions(checkpoint.key.replace("saes/", "features/", 1)) if store else ()
    return next(
        (open_features(each.folder) for each in versions if each.manifest.inputs[checkpoint.key] == wanted), None
    )
