"""From a project file to a checked `Project`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import AfterValidator, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.config.circuits import Circuit
from sae_pipeline.config.datasets import TaggedDataset, TokenDataset
from sae_pipeline.config.fields import Name, Section
from sae_pipeline.config.globs import glob_enters
from sae_pipeline.config.layers import Families, across_layers, keys_by_layer
from sae_pipeline.config.pairs import check_pair
from sae_pipeline.config.project import General, Project
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.config.sets import section_for
from sae_pipeline.config.studies import Study
from sae_pipeline.config.sweeps import expand_sweep
from sae_pipeline.config.yaml_reader import read_yaml
from sae_pipeline.errors import ConfigError, suggest

S = TypeVar("S", bound=Section)
MAX_SAES = 10_000
MAX_NAME_LENGTH = 200
"""Names become file names, with a few characters added."""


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
        for name in project.studies:
            _check_study(project, name)
        for name in project.circuits:
            _check_circuit(project, name)
        _check_store_location(project)
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    return project


def parse_section(model: type[S], data: Any, where: str) -> S:
    section: S = _validated(model.model_validate, data, where)
    return section


def _parse_set(entry: Any, where: str) -> Any:
    kind = TypeAdapter(Annotated[Any, AfterValidator(section_for)])
    return parse_section(_validated(kind.validate_python, entry, where), entry, where)


def _parse_tagged(union: Any, entries: dict[str, object], section: str) -> dict[str, Any]:
    adapter = TypeAdapter(union)
    return {name: _validated(adapter.validate_python, data, f"{section}.{name}", 1) for name, data in entries.items()}


def _validated(validate: Callable[[Any], Any], data: Any, where: str, tags: int = 0) -> Any:
    """`tags` is how many steps pydantic puts in front of an error's location, to name a union's member."""
    if not isinstance(data, dict):
        raise ConfigError(f"{where or 'the file'}: expected keys with values (`key: value`), not {data!r:.60}.")
    try:
        return validate(data)
    except ValidationError as error:
        raise ConfigError("\n".join(_describe(detail, where, tags) for detail in error.errors()[:10])) from None


def _describe(detail: ErrorDetails, where: str, tags: int = 0) -> str:
    context = detail.get("ctx", {})
    key = context.get("key") or context.get("discriminator", "").strip("'")
    steps = [where, *(str(step) for step in detail["loc"][tags:] if step != "[key]"), key]
    message = detail["msg"].removeprefix("Value error, ")
    if detail["type"] in ("missing", "union_tag_not_found"):
        message = "this key is required; add it"
    elif detail["type"] in ("literal_error", "union_tag_invalid"):
        given = context.get("tag", detail["input"])
        expected = context.get("expected") or context["expected_tags"]
        choices = expected.replace(" or ", ", ").replace("'", "").split(", ")
        message = f"{given!r} is not valid. {suggest(str(given), choices)}"
    elif detail["type"] not in ("value_error", "unknown_key"):
        message = f"{message[0].lower()}{message[1:]}, not {detail['input']!r:.60}"
    return f"{'.'.join(filter(None, steps))}: {message}{'' if message[-1] in '.?' else '.'}"


def _parse(document: Any, file: Path) -> Project:
    if isinstance(document, dict):
        document = {
            key: value for key, value in document.items() if value is not None or key not in General.model_fields
        }
    general = parse_section(General, document, "")
    datasets = _parse_tagged(TaggedDataset, general.datasets, "datasets")
    sets = {name: _parse_set(entry, f"activations.{name}") for name, entry in general.activations.items()}
    families = {
        f"{name}/{site}": {layer: f"{name}/{own}" for layer, own in layers.items()}
        for name, config in sets.items()
        for site, layers in config.families().items()
    }
    saes: dict[str, SaeConfig] = {}
    sweeps = {}
    for name, data in general.saes.items():
        variants = _variants(name, data, families)
        if len(saes) + len(variants) > MAX_SAES:
            raise ConfigError(f"saes.{name}: this passes the limit of {MAX_SAES:,} SAEs. Split the project.")
        if name not in variants:
            sweeps[name] = {variant: values for variant, (values, _) in variants.items()}
        for variant, (_, merged) in variants.items():
            if variant in saes:
                raise ConfigError(f"saes.{variant}: an SAE and a sweep's variant share this name. Rename one.")
            saes[variant] = parse_section(SaeConfig, merged, f"saes.{variant}")
    saes |= _paired_starts(saes, sweeps)
    expanded = {name: config.expanded(f"activations.{name}") for name, config in sets.items()}
    studies = {name: parse_section(Study, entry, f"studies.{name}") for name, entry in general.studies.items()}
    circuits = {name: parse_section(Circuit, entry, f"circuits.{name}") for name, entry in general.circuits.items()}
    return Project(file, general, datasets, expanded, saes, sweeps, studies, circuits)


def _variants(name: str, data: Any, families: Families) -> dict[str, tuple[dict[str, Any], Any]]:
    """By name: the values that set each apart, and all its keys."""
    if not isinstance(data, dict):
        return {name: ({}, data)}
    shared = {key: value for key, value in data.items() if key != "sweep"}
    found = {}
    for variant, values in (expand_sweep(name, data["sweep"]) if "sweep" in data else {name: {}}).items():
        merged = across_layers(shared | values, families, f"saes.{name}")
        layers = keys_by_layer(merged, families, f"saes.{name}")
        for layer, keys in layers.items():
            found[f"{name}__layer{layer}{variant.removeprefix(name)}"] = {"layer": layer} | values, keys
        found |= {} if layers else {variant: (values, merged)}
    return found


def _paired_starts(saes: dict[str, SaeConfig], sweeps: dict[str, dict[str, Any]]) -> dict[str, SaeConfig]:
    """Where `init_from` names a sweep or several layers, an SAE starts from the variant with its own values."""
    values = {variant: own for each in sweeps.values() for variant, own in each.items()}
    paired = {}
    for name, sae in saes.items():
        variants = sweeps.get(sae.init_from or "")
        if variants and not sae.cross_layer:
            own = values.get(name, {})
            fitting = [each for each in variants if all(own.get(key) == v for key, v in variants[each].items())]
            if not fitting:
                raise ConfigError(
                    f"saes.{name}.init_from: {sae.init_from} is several SAEs. Name one, such as {next(iter(variants))}."
                )
            paired[name] = sae.model_copy(update={"init_from": fitting[0]})
    return paired


def _check_names(project: Project) -> None:
    names = TypeAdapter(Name)
    for section in ("datasets", "activations", "saes", "studies", "circuits"):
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
        config.check_references(f"activations.{name}", project.datasets)
    for name, dataset in project.datasets.items():
        has_one = dataset.tokenizer_name() or any(reader.is_pretrained for reader in project.readers(name))
        if isinstance(dataset, TokenDataset) and not has_one:
            raise ConfigError(
                f"datasets.{name}.tokenizer: this key is required, since no pretrained model reads the dataset. "
                "Add it. For data that is token ids, give their number, as in `tokenizer: 61 ids`."
            )
    sites = [f"{name}/{site}" for name, config in project.activations.items() for site in config.sites]
    for name, sae in project.saes.items():
        pairs = list(map(sae.paired, (*sae.sources, *sae.eval_data)))
        pairing = "target" if sae.target else "crosscode"
        named = {"crosscode": sae.crosscode or [], "data": sae.sources, "eval_data": sae.eval_data}
        for key, sources in (*named.items(), (pairing, [site for own in pairs for site in own])):
            for source in (source for source in sources if source not in sites):
                raise ConfigError(f"saes.{name}.{key}: there is no site {source!r}. {suggest(source, sites)}")
        for first, *partners in pairs:
            for partner in partners:
                check_pair(first, partner, project, f"saes.{name}.{pairing}")
        if sae.cross_layer and sae.init_from:
            _check_starts_by_layer(project, name)
        chain = project.ancestors(name)
        if name in chain:
            raise ConfigError(f"saes.{name}.init_from: {' → '.join([name, *chain])} is a circle. Remove one of them.")
        if sae.cluster.nodes > 1 and project.streamed_sets(name):
            raise ConfigError(f"saes.{name}.cluster: streamed rows train on one machine. Remove it, or cache the rows.")


def _check_starts_by_layer(project: Project, name: str) -> None:
    def site_of(source: str | None) -> object:
        activations, _, site = str(source).partition("/")
        config = project.activations.get(activations)
        return config.sites.get(site) if isinstance(config, HarvestedSet) else site

    starts = [project.saes[each] for each in project.starts_of(name)]
    own = [(site_of(read), site_of(target)) for read, target in project.saes[name].cross_layer or ()]
    if [(site_of(start.sources[0]), site_of(start.target)) for start in starts] != own:
        raise ConfigError(
            f"saes.{name}.init_from: name the transcoders of this project that are one for each of the same "
            f"{len(own)} `layers`, with the same sites and without a sweep."
        )


def _check_study(project: Project, name: str) -> None:
    study = project.studies[name]
    if study.sae not in project.saes:
        hint = suggest(study.sae, project.sweeps.get(study.sae, project.saes))
        raise ConfigError(f"studies.{name}.sae: there is no single SAE {study.sae!r}. {hint}")
    where = f"studies.{name}.{'between' if study.between else 'sae'}"
    sae = project.saes[study.sae]
    if study.between and (sae.crosscode or sae.cross_layer):
        raise ConfigError(f"{where}: a {sae.family} reads several sites at once. Use `by`, or another SAE.")
    sites = [f"{own}/{site}" for own, config in project.activations.items() for site in config.sites]
    for source in project.sources_of(name):
        if source not in sites:
            raise ConfigError(f"{where}: there is no site {source!r}. {suggest(source, sites)}")
        dataset = project.activations[source.partition("/")[0]].dataset_name()
        if dataset is None or project.datasets[dataset].kind == "prompts":
            raise ConfigError(f"{where}: {source} has no documents. Use a set of texts, chats or pictures.")
    datasets = project.datasets_of(name)
    if len(set(datasets)) < len(datasets):
        raise ConfigError(f"{where}: two of its sources read one dataset, whose documents would count twice.")


def _check_circuit(project: Project, name: str) -> None:
    named = project.circuits[name].transcoders
    if not project.transcoders_of(named):
        hint = suggest(named, project.transcoder_sets())
        raise ConfigError(
            f"circuits.{name}.transcoders: {named!r} is no cross-layer transcoder of this project, "
            f"and no set with a transcoder for each layer. {hint}"
        )


def _check_store_location(project: Project) -> None:
    store = project.store_path.resolve()
    for files in project.raw_files().values():
        inside = {label: os.path.relpath(store, root.resolve()) for label, root in files.roots.items()}
        if any(
            way.split("/")[0] != ".." and glob_enters(files.patterns.get(label, "**"), way)
            for label, way in inside.items()
        ):
            raise ConfigError(
                f"store: {store} lies inside the raw folder of {files.where}, which is never written to. "
                "Move the store, or the data into a folder of its own."
            )
