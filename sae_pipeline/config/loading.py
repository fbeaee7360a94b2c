"""From a project file to a checked `Project`."""

import os
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from sae_pipeline.config.activations import PIXELS, ActivationSet, ArraySet, HarvestedSet, ShardSet
from sae_pipeline.config.datasets import DATASET_KINDS, Dataset
from sae_pipeline.config.fields import Name, Section
from sae_pipeline.config.project import General, Project
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.config.sweeps import expand_sweep
from sae_pipeline.config.yaml_reader import read_yaml
from sae_pipeline.errors import ConfigError, suggest

S = TypeVar("S", bound=Section)
MAX_SAES = 10_000
MAX_NAME_LENGTH = 200
"""Names become file names, with a few characters added."""
_KEYS_BY_KIND = {
    "images": ("resolution", "image_mean", "image_std", "timesteps"),
    "prompts": ("steps", "inference_steps", "guidance_scale"),
}


def find_project() -> Path | None:
    """`$SAE_PROJECT`, else `./sae.yaml`, else None."""
    if named := os.environ.get("SAE_PROJECT"):
        path = Path(named).expanduser()
        if not path.exists():
            raise ConfigError(f"SAE_PROJECT names {path}, which does not exist. Correct or unset the variable.")
        return path
    return Path("sae.yaml") if Path("sae.yaml").exists() else None


def load_project(path: str | os.PathLike[str]) -> Project:
    file = Path(path).expanduser().absolute()
    if file.is_dir():
        file /= "sae.yaml"
    return parse_project(read_yaml(file), file)


def parse_project(document: Any, file: Path) -> Project:
    try:
        project = _parse({} if document is None else document, file)
        _check_names(project)
        _check_references(project)
        _check_store_location(project)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    return project


def parse_section(model: type[S], data: Any, where: str) -> S:
    if not isinstance(data, dict):
        raise ConfigError(f"{where or 'the file'}: expected keys with values (`key: value`), not {data!r:.60}.")
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(detail, where) for detail in error.errors()[:10])) from None


def _describe(detail: ErrorDetails, where: str) -> str:
    context = detail.get("ctx", {})
    steps = [where, *(str(step) for step in detail["loc"] if step != "[key]"), context.get("key", "")]
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "missing":
        message = "this key is required; add it"
    elif detail["type"] == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        message = f"{detail['input']!r} is not valid. {suggest(str(detail['input']), choices)}"
    elif detail["type"] not in ("value_error", "unknown_key"):
        message = f"{message[0].lower()}{message[1:]}, not {detail['input']!r:.60}"
    return f"{'.'.join(filter(None, steps))}: {message}{'' if message[-1] in '.?' else '.'}"


def _parse(document: Any, file: Path) -> Project:
    if isinstance(document, dict):
        document = {
            key: value for key, value in document.items() if value is not None or key not in General.model_fields
        }
    general = parse_section(General, document, "")
    saes: dict[str, SaeConfig] = {}
    sweeps = {}
    for name, data in general.saes.items():
        variants: dict[str, dict[str, Any]] = {name: {}}
        if isinstance(data, dict) and "sweep" in data:
            variants = sweeps[name] = expand_sweep(name, data["sweep"])
            data = {key: value for key, value in data.items() if key != "sweep"}
        if len(saes) + len(variants) > MAX_SAES:
            raise ConfigError(f"saes.{name}: this passes the limit of {MAX_SAES:,} SAEs. Split the project.")
        for variant, values in variants.items():
            if variant in saes:
                raise ConfigError(f"saes.{variant}: an SAE and a sweep's variant share this name. Rename one.")
            merged = {**data, **values} if isinstance(data, dict) else data
            saes[variant] = parse_section(SaeConfig, merged, f"saes.{variant}")
    return Project(
        file=file,
        general=general,
        datasets={name: _parse_dataset(data, f"datasets.{name}") for name, data in general.datasets.items()},
        activations={name: _parse_set(data, f"activations.{name}") for name, data in general.activations.items()},
        saes=saes,
        sweeps=sweeps,
    )


def _parse_dataset(data: Any, where: str) -> Dataset:
    kind = str(data.get("kind", "")) if isinstance(data, dict) else "text"
    if not kind:  # most often a misspelt `kind`
        known = {key for model in DATASET_KINDS.values() for key in model.model_fields}
        for key in data.keys() - known:
            raise ConfigError(f"{where}.{key}: unknown key. {suggest(key, sorted(known))}")
    if kind not in DATASET_KINDS:
        problem = f"{kind!r} is not valid" if kind else "this key is required"
        raise ConfigError(f"{where}.kind: {problem}. {suggest(kind, DATASET_KINDS)}")
    return parse_section(DATASET_KINDS[kind], data, where)


def _parse_set(data: Any, where: str) -> ActivationSet:
    sources = [key for key in ("model", "shards", "arrays") if isinstance(data, dict) and key in data]
    if len(sources) > 1:
        raise ConfigError(f"{where}: give only one of `{'` and `'.join(sources)}`.")
    if sources == ["shards"]:
        return parse_section(ShardSet, data, where)
    if sources == ["arrays"]:
        return parse_section(ArraySet, data, where)
    for key in data if isinstance(data, dict) and not sources else ():
        if key not in HarvestedSet.model_fields:
            raise ConfigError(
                f"{where}.{key}: unknown key. {suggest(key, [*HarvestedSet.model_fields, 'shards', 'arrays'])}"
            )
    return parse_section(HarvestedSet, data, where)


def _check_names(project: Project) -> None:
    names = TypeAdapter(Name)
    for section in ("datasets", "activations", "saes"):
        for name in getattr(project.general, section):
            try:
                names.validate_python(name)
            except ValidationError as error:
                raise ConfigError(_describe(error.errors()[0], f"{section}.{name}")) from None
        for name in getattr(project, section):
            if len(name) > MAX_NAME_LENGTH:
                raise ConfigError(
                    f"{section}.{name:.60}...: the name is over {MAX_NAME_LENGTH} characters. "
                    "Shorten it, or sweep fewer keys."
                )
    for name in project.datasets.keys() & project.activations.keys():
        raise ConfigError(f"activations.{name}: a dataset has this name too. Rename one of them.")
    for name in project.sweeps.keys() & project.saes.keys():
        raise ConfigError(f"saes.{name}: a sweep and another sweep's variant share this name. Rename one.")


def _check_references(project: Project) -> None:
    for name, config in project.activations.items():
        if not isinstance(config, HarvestedSet):
            continue
        where = f"activations.{name}"
        if config.dataset not in project.datasets:
            hint = suggest(config.dataset, project.datasets)
            raise ConfigError(f"{where}.dataset: there is no dataset {config.dataset!r}. {hint}")
        kind = project.datasets[config.dataset].kind
        if config.model == PIXELS and kind != "images":
            raise ConfigError(f"{where}.model: `pixels` needs a dataset of images, and {config.dataset} is {kind}.")
        for needed, keys in _KEYS_BY_KIND.items():
            for key in keys:
                if getattr(config, key) is not None and kind != needed:
                    raise ConfigError(f"{where}.{key}: only for a dataset of {needed}, not {kind}. Remove it.")
    sites = [f"{name}/{site}" for name, config in project.activations.items() for site in config.sites]
    for name, sae in project.saes.items():
        for source in sae.sources:
            if source not in sites:
                raise ConfigError(f"saes.{name}.data: there is no site {source!r}. {suggest(source, sites)}")


def _check_store_location(project: Project) -> None:
    folders = {f"datasets.{name}": [config.path, config.val_path] for name, config in project.datasets.items()}
    for name, config in project.activations.items():
        if isinstance(config, ShardSet):
            folders[f"activations.{name}"] = [*config.shards]
    store = project.store_path.resolve()
    for where, paths in folders.items():
        for path in filter(None, paths):
            if store.is_relative_to(project.path(path).resolve()):
                raise ConfigError(
                    f"store: {store} lies inside the raw folder of {where}, which is never written to. "
                    "Move the store, or the data into a folder of its own."
                )
