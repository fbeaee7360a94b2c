"""The step that trains one SAE, or all that share a pass of a model."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from logging import Logger
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.config.cluster import Cluster
from sae_pipeline.config.project import Project
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.dictionary.details import SaeDoubts, SaeHistory
from sae_pipeline.engine.pipeline.stage import Build
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.details import Measured
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.errors import ConfigError, DataError, StoreError
from sae_pipeline.stages.saes.asset import SaeAsset
from sae_pipeline.stages.saes.kl_step import finish_draft, traced_for_kl
from sae_pipeline.stages.saes.worse_updates import QUICK_ROWS, check_not_far_worse

if TYPE_CHECKING:
    from sae_pipeline.analysis.evaluation.sources import Source
    from sae_pipeline.dictionary.base import Sae
    from sae_pipeline.dictionary.training.build import SaeBuild
    from sae_pipeline.dictionary.training.job import StreamedSet

_QUICK_METRICS = ("fvu", "fvu_typical", "pca_fvu", "l0", "l0_typical", "outlier_fraction", "dead_fraction", "rows")


def train_step(build: Build, nodes: Mapping[str, SaeAsset], project: Project) -> None:
    from sae_pipeline.dictionary.training.build import train_in_passes
    from sae_pipeline.engine.hardware import room_on

    builds = {key: _start(node, build) for key, node in nodes.items()}
    needed = {key: each for key, each in builds.items() if each.is_needed}
    sets = {name: each for key in needed for name, each in _streamed_sets(nodes[key], build).items()}
    takes_all = any(not each.leased_devices for key in needed for each in nodes[key].streamed.values())
    # One lease for training and measuring, or a finished training would wait behind the next to be published.
    with build.runtime.lease(0 if takes_all else max([1, *(nodes[key].devices for key in needed)])) as devices:
        room = room_on(devices[0], len(devices), project.device_memory)
        if needed and not sets:
            needed.popitem()[1].run_alone(devices, room, build.runtime)
        ended = [key for key in builds if key not in needed]
        trained: Iterable[str] = ()
        if needed:
            cluster = Cluster.largest([project.cluster_of(nodes[key].name) for key in needed])
            trained = train_in_passes(needed, sets, cluster, devices, room, build.runtime)
        for key in chain(ended, trained):
            with build.alone(key):
                builds[key].fill_draft()
                if nodes[key].config.kl_tokens and builds[key].is_new_training:
                    finish_draft(nodes[key], build, builds[key].draft, devices)
                _judge(builds[key], devices[0], room)
                build.publish(key)


def _start(node: SaeAsset, build: Build) -> "SaeBuild":
    from sae_pipeline.analysis.labels.placing import labelled_latents
    from sae_pipeline.dictionary.formats.checkpoint import WEIGHTS
    from sae_pipeline.dictionary.training.build import SaeBuild
    from sae_pipeline.dictionary.training.stored import StoredTrainings
    from sae_pipeline.dictionary.training.updates import units_of

    config = node.config
    tables = {}
    memmaps = {site: build.parent(f"memmaps/{site}") for site in config.sites}
    for site, memmap in memmaps.items():
        if (site.partition("/")[0] in node.streamed) != bool(MemmapDetails.of(memmap).stream):
            raise StoreError(f"memmaps/{site} was built with another `cache`. Materialize '*'.")
    if config.kl_tokens:
        traced_for_kl(node, build)
    if config.family != "SAE":
        check_pairs(config, memmaps, node.where)
    for site in config.sites:
        streamed = node.streamed.get(site.partition("/")[0])
        own = [memmaps[each] for each in (config.paired(site) if site in config.sources else [site])]
        tables[site] = units_of(own, build.parent(f"datasets/{streamed.dataset}") if streamed else None)

    def initial() -> list[Path]:
        own = [build.parent(f"saes/{name}").checked(WEIGHTS).parent for name in node.project.starts_of(node.name)]
        return own or [build.identities.checkpoint_folder(str(config.init_from), f"{node.where}.init_from")]

    root = build.identities.root
    log = build.runtime.log
    draft = build.draft(node.key)
    stored = StoredTrainings(
        draft, memmaps, build.former_keys(node.stage) + ([] if draft.previous else _reused_keys(node))
    )
    labelled = partial(labelled_latents, node.project, node.name)
    started = SaeBuild(draft, config, node.project, memmaps, tables, stored, initial, labelled, log)
    if started.is_needed:
        started.job.metadata |= named_site(started.job.metadata, root, log)
    return started


def _reused_keys(node: SaeAsset) -> list[str]:
    """A new SAE may have been any of these, whose name now stands for other settings. A sweep's names never do."""
    project = node.project
    swept = {name for names in project.sweeps.values() for name in names}
    others = (name for name in project.saes if name not in swept)
    return [f"saes/{name}" for name in others if project.saes[name].settings() != node.settings]


def check_pairs(config: SaeConfig, memmaps: dict[str, Artifact], where: str) -> None:
    from sae_pipeline.analysis.evaluation.sources import open_sources

    try:
        open_sources(memmaps, config)
    except (ConfigError, DataError) as error:
        raise type(error)(f"{where}: {error}") from error


def _unpaired(config: SaeConfig, memmaps: dict[str, Artifact], sources: "dict[str, Source]") -> Iterator[str]:
    for name, source in sources.items():
        paired = len(source.train) + len(source.held_out) * (source.held_out is not source.train)
        for site in config.paired(name) if not source.train.stream else ():
            stored = sum(memmaps[site].manifest.counts.values())
            if stored > paired:
                yield (
                    f"Only {paired:,} of the {stored:,} rows of {site} have a partner, and the others are left out. "
                    "Give the paired sets the same `max_rows` and `max_val_rows`."
                )


def _streamed_sets(node: SaeAsset, build: Build) -> "dict[str, StreamedSet]":
    from sae_pipeline.analysis.evaluation.tracing import trace_rows
    from sae_pipeline.dictionary.training.job import StreamedSet

    found = {}
    for source in node.config.sites:
        name = source.partition("/")[0]
        config = node.streamed.get(name)
        if config:
            dataset = build.parent(f"datasets/{config.dataset}")
            datasets = {config.dataset: (node.project.datasets[config.dataset], dataset)}
            trace = trace_rows(build.parent(f"memmaps/{source}"), config, datasets, build.identities)
            assert trace is not None
            found[name] = StreamedSet(spec=trace.batcher.spec, dataset=dataset.folder)
    return found


def named_site(metadata: dict[str, Any], root: Path, log: Logger) -> dict[str, Any]:
    """Stored rows need no model, so a training goes on without its config."""
    from sae_pipeline.dictionary.formats.saelens_metadata import site_names

    try:
        names = site_names(metadata, root)
        return {"site_names": names} if names else {}
    except ConfigError as error:
        log.warning(f"{error} SAELens will not find this SAE's site until you run `export --format saelens`.")
        return {}


def _judge(trained: "SaeBuild", device: str, room: int) -> None:
    from sae_pipeline.dictionary.placement import read_for_device
    from sae_pipeline.dictionary.training.history import read_history
    from sae_pipeline.dictionary.training.updates import advice
    from sae_pipeline.web.pictures import draw_curves

    draft = trained.draft
    manifest = trained.draft.manifest
    job = trained.job

    def read(folder: Path) -> "Sae":
        return read_for_device(folder, job.project_root, job.named_code, device, room, draft.folder)

    sae = read(draft.folder)
    earlier = chain(filter(None, [trained.previous]), draft.store.readable_versions(draft.key))
    judge_draft(draft, sae, trained.memmaps, job.config, trained.reborn, earlier)
    if trained.is_new_training and draft.previous:
        check_not_far_worse(draft, draft.previous, trained.memmaps, job, read)
    draw_curves(read_history(draft.folder), draft.folder / "curves.png")
    trained.release()
    said = advice(sae.metadata.get("lineage", {}), SaeHistory.of(manifest).changes, draft.key)
    if said:
        SaeDoubts(retraining_is_better=said).add_to(manifest)
        manifest.warnings.append(f"{said}.")


def judge_draft(
    draft: Draft,
    sae: "Sae",
    memmaps: dict[str, Artifact],
    config: SaeConfig,
    reborn: list[int],
    earlier: Iterable[Artifact],
) -> None:
    """Adds quick metrics, and matches it against the first of the `earlier` versions that is sound."""
    from sae_pipeline.activations.batches.mixture import training_rows
    from sae_pipeline.analysis.evaluation.reconstruction import judge, summarize
    from sae_pipeline.analysis.evaluation.repeats import l0_without_repeats
    from sae_pipeline.analysis.evaluation.sources import open_sources
    from sae_pipeline.analysis.features.density import sampled_densities
    from sae_pipeline.analysis.features.lineage import record_version

    manifest = draft.manifest
    sources = open_sources(memmaps, config)
    judged = {name: judge(sae, source, QUICK_ROWS) for name, source in sources.items()}
    metrics = summarize(sae, sources, judged)
    repeats = l0_without_repeats(sae, sources)
    quick = {key: metrics[key] for key in (*_QUICK_METRICS, "linear_fvu") if key in metrics}
    Measured(metrics=quick).add_to(manifest)
    manifest.warnings += _unpaired(config, memmaps, sources)
    if repeats:
        SaeDoubts(l0_without_repeats=repeats.l0).add_to(manifest)
        manifest.warnings.append(repeats.warning)
    manifest.counts["train"] = sum(training_rows(source.train) for source in sources.values())
    manifest.counts["val"] = sum(len(each.held_out) for each in sources.values() if each.held_out is not each.train)
    if metrics["split"] == "train" and not config.checkpoint:
        manifest.warnings.append("There is no holdout, so the FVU is that of training rows.")

    densities_of = partial(sampled_densities, sources=sources, most_rows=QUICK_ROWS)
    record_version(draft, sae, reborn, densities_of, earlier)
