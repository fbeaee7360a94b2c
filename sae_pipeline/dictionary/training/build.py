"""Building `saes/<name>`."""

import shutil
from collections.abc import Callable, Iterator
from itertools import islice
from logging import Logger
from pathlib import Path
from typing import Any

from sae_pipeline.activations.details import MemmapDetails
from sae_pipeline.config.cluster import Cluster
from sae_pipeline.config.project import Project
from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.dictionary.details import SaeHistory, Trained, TrainingSummary
from sae_pipeline.dictionary.footprint import Footprint, check_fit, passes, spread, together
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.dictionary.training import checkpoints
from sae_pipeline.dictionary.training.history import METRICS
from sae_pipeline.dictionary.training.identity import run_name, weights_identity
from sae_pipeline.dictionary.training.job import ERROR, Job, Pass, StreamedSet
from sae_pipeline.dictionary.training.launch import launch
from sae_pipeline.dictionary.training.loop import REBORN, SUMMARY, train
from sae_pipeline.dictionary.training.shared_pass import run_pass
from sae_pipeline.dictionary.training.stored import StoredTrainings
from sae_pipeline.dictionary.training.superseded_runs import set_other_runs_aside
from sae_pipeline.dictionary.training.updates import obstacle, plan_update, training_data, units_file
from sae_pipeline.engine.progress import format_bytes
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.engine.store.digests import fingerprint
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.store import published_ns
from sae_pipeline.engine.store.units import Table
from sae_pipeline.errors import ConfigError, DeviceMemoryError, TrainingError
from sae_pipeline.kernels.first_use import announce


class SaeBuild:
    """One SAE's draft. If the store has a training with its settings and rows, it gets that one's checkpoint."""

    def __init__(
        self,
        draft: Draft,
        config: SaeConfig,
        project: Project,
        memmaps: dict[str, Artifact],
        tables: dict[str, Table],
        stored: StoredTrainings,
        initial: Callable[[], list[Path]],
        labelled: Callable[[Artifact], list[int]],
        log: Logger,
    ) -> None:
        """`tables` has each site's training units, and `initial` gives the folders of `init_from`.

        `labelled` gives the latents of a version that people have named.
        """
        self.draft = draft
        self.memmaps = memmaps
        self._tables = tables
        manifest = draft.manifest
        self._labelled = labelled
        data = training_data(config, memmaps)
        own_code = manifest.inputs.get("architecture")
        identity = manifest.parts["weights"] = weights_identity(manifest.inputs, manifest.config, data)
        self.job = Job(
            config=config,
            memmaps={site: memmaps[site].folder for site in config.sites},
            folder=draft.work / run_name(identity),
            project_root=project.root,
            named_code=project.named_code(),
            metadata=rows_record(config, memmaps) | ({"code": own_code} if own_code else {}),
        )
        may_continue = config.on_new_data == "continue" and not draft.force
        self._kept = None if draft.force else stored.on_rows(data, any_start=may_continue)
        self.previous = self._kept or (stored.newest_alike() if may_continue else None)
        """The version that its features are matched against."""
        self.previous = self.previous or stored.newest() or stored.newest_alike()
        if not self._kept and may_continue and self._can_continue(log):
            self._plan_update(identity, log)
        elif config.init_from and not self._kept:
            self.job.starts = initial()
            self.job.metadata["lineage"] = {"init_from": config.init_from}
        set_other_runs_aside(draft, self.job, log)
        (self.job.folder / ERROR).unlink(missing_ok=True)
        self._finished = None if self._kept else checkpoints.sound_step(self.job.folder / checkpoints.FINAL)
        if self._kept:
            log.info(f"{draft.key}: {self._why_kept(self._kept)}")
        elif self._finished:
            log.info(f"{draft.key}: An earlier run finished all {self._finished:,} steps, so none is trained again")

    def _why_kept(self, kept: Artifact) -> str:
        if kept.manifest.key != self.draft.key:
            return f"Taking over a version of {kept.manifest.key}, which had these settings and rows"
        if kept.folder != self.draft.store.current_version(self.draft.key):
            return f"Bringing back the version {kept.folder.name}, which had these settings and rows"
        if SaeHistory.of(kept).restored_for:
            return "The restored weights stay until the training rows or settings change"
        return "The training rows and settings are as they were, so the weights are kept"

    def _can_continue(self, log: Logger) -> bool:
        if self.previous is None:
            return False
        sites = self.job.config.paired(self.job.config.sources[0])
        cause = obstacle(self.previous, self.draft, [MemmapDetails.of(self.memmaps[site]).width for site in sites])
        if cause:
            log.warning(f"{self.draft.key} cannot continue, since {cause}. It is trained anew, with other numbers.")
        return not cause

    def _plan_update(self, identity: str, log: Logger) -> None:
        assert self.previous is not None
        job = self.job
        parent = self.previous.manifest.files[WEIGHTS]["digest"]
        job.update = plan_update(self.previous, job.config, self.memmaps, self._tables, self._labelled(self.previous))
        job.starts = [self.previous.folder]
        job.folder = self.draft.work / run_name(fingerprint(identity, parent, *job.update.labelled))
        fraction = job.update.new_fraction(job.config)
        job.metadata["lineage"] = {"continues": parent, "update": job.update.number, "new_fraction": fraction}
        why = f"{fraction:.1%} of the rows are new to it"
        if job.update.fvu_before is not None:
            job.metadata["lineage"]["model_moved"] = True
            why = "A model's weights have changed"
        log.info(f"{self.draft.key}: Continuing from the published {job.config.family}. {why}.")

    @property
    def is_new_training(self) -> bool:
        return self._kept is None

    def release(self) -> None:
        """Lets the version before be dropped."""
        if self.previous:
            self.previous.close()

    @property
    def reborn(self) -> list[int]:
        return list(durable.read_json(self.job.folder / REBORN) or [])

    @property
    def is_needed(self) -> bool:
        return not self._kept and not self._finished

    def fit(self, device: str, ranks: int, room: int, where: str) -> Footprint:
        """Decides whether its latents are split, and refuses it if it cannot fit."""
        sizes = {source: MemmapDetails.of(memmap).size() for source, memmap in self.memmaps.items()}
        footprint = Footprint.within(room, ranks, self.job.config, sizes, device.startswith("cuda"))
        check_fit(where, footprint, device, room)
        self.job.is_split = footprint.parts > 1
        return footprint

    def run_alone(self, devices: list[str], room: int, runtime: Runtime) -> None:
        """On stored rows."""
        job = self.job
        where = self.draft.key.replace("/", ".")
        ranks = len(devices) * job.config.cluster.nodes
        self.fit(devices[0], ranks, room, where)
        announce(devices[0], runtime.log)
        try:
            if ranks > 1:
                launch(job, [self.draft.key], job.config.cluster, devices, self.draft.store, runtime)
            else:
                train(job, devices[0], runtime)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from error

    def fill_draft(self) -> None:
        draft = self.draft
        manifest = self.draft.manifest
        if self.previous and (former := _former_keys(self.previous, draft.key)):
            SaeHistory(formerly=former).add_to(manifest)
        if self._kept:
            self._take_over(self._kept)
        else:
            self._collect_training()
        (draft.folder / "units").mkdir(exist_ok=True)
        for number, table in enumerate(self._tables.values()):
            if units_file(number) not in manifest.files and not SaeHistory.of(manifest).restored_for:
                durable.write_array(draft.folder / units_file(number), table["id"])

    def _take_over(self, kept: Artifact) -> None:
        manifest = self.draft.manifest
        for name, record in kept.manifest.files.items():
            is_extra = name.startswith(("checkpoints/", "tensorboard/", "units/"))
            if name in (CONFIG, WEIGHTS, METRICS) or (is_extra and _is_sound(kept, name)):
                self.draft.link(kept.folder / name, name, record)
        trained = Trained.of(kept)
        trained.add_to(manifest)
        history = SaeHistory.of(kept)
        trained_ns = history.trained_ns or published_ns(kept)
        SaeHistory(trained_ns=trained_ns, restored_for=history.restored_for).add_to(manifest)
        manifest.work = {"computed": 0, "reused": trained.training.rows}

    def _collect_training(self) -> None:
        draft = self.draft
        manifest = self.draft.manifest
        if self.job.update and self.previous and (lost := set(self.reborn) & set(self._labelled(self.previous))):
            raise TrainingError(
                f"{draft.key}: feature {min(lost)} was labelled while this update restarted it, so the update is not "
                "published. Run again, and the next one leaves it as it is."
            )
        problem = durable.read_json(self.job.folder / ERROR)
        if problem:
            raise TrainingError(f"{draft.key.replace('/', '.')}: {problem}")
        _collect(self.job, draft.folder)
        summary = TrainingSummary(**durable.read_json(self.job.folder / SUMMARY))
        if self._finished:
            summary = summary.model_copy(update={"resumed_from_step": self._finished})
        Trained(training=summary).add_to(manifest)
        reused = summary.rows * summary.resumed_from_step // summary.steps
        manifest.work = {"computed": summary.rows - reused, "reused": reused}


def rows_record(config: SaeConfig, memmaps: dict[str, Artifact]) -> dict[str, Any]:
    """What a checkpoint says of its rows."""
    sources = {site: MemmapDetails.of(memmaps[site]).source for site in config.sites}
    paired = {"paired": {source: config.paired(source) for source in config.sources}} if config.family != "SAE" else {}
    return {"data": training_data(config, memmaps), "sources": sources, **paired}


def train_in_passes(
    trainings: dict[str, SaeBuild],
    sets: dict[str, StreamedSet],
    cluster: Cluster,
    devices: list[str],
    room: int,
    runtime: Runtime,
) -> Iterator[str]:
    """On streamed rows. Yields each key once its training has ended, well or not."""
    spans_devices = any(each.spec.config.device_map for each in sets.values())
    ranks = 1 if spans_devices else len(devices) * cluster.nodes
    footprints = {}
    for key, training in trainings.items():
        try:
            footprints[key] = training.fit(devices[0], ranks, room, "it")
        except DeviceMemoryError as error:
            durable.write_json(training.job.folder / ERROR, str(error))
            yield key
    groups = passes(footprints, ranks, room)
    if len(groups) > 1:
        runtime.log.warning(
            f"Together the {len(footprints)} SAEs need about {format_bytes(together(footprints, ranks))}, and "
            f"{devices[0]} has {format_bytes(room)}, so they train in {len(groups)} passes of the model."
        )
    announce(devices[0], runtime.log)
    for number, keys in enumerate(groups, 1):
        runtime.log.info(
            f"Pass {number} of {len(groups)}: {len(keys)} {'SAE' if len(keys) == 1 else 'SAEs'} on streamed rows"
        )
        shares = spread({key: footprints[key] for key in keys}, ranks)
        shared = Pass(jobs={key: trainings[key].job for key in keys}, shares=shares, sets=sets)
        if ranks > 1:
            launch(shared, keys, cluster, devices, trainings[keys[0]].draft.store, runtime)
        else:
            run_pass(shared, devices, runtime)
        yield from keys


def _former_keys(previous: Artifact, key: str) -> list[str]:
    """The names that it had before, under which its labels may lie."""
    return sorted({previous.manifest.key, *SaeHistory.of(previous).formerly} - {key})


def _is_sound(previous: Artifact, name: str) -> bool:
    """Whether every file in that file's folder is, since half a checkpoint is of no use."""
    folder = name.rpartition("/")[0] + "/"
    return not any(previous.fault(each, deep=True) for each in previous.manifest.files if each.startswith(folder))


def _collect(job: Job, draft: Path) -> None:
    for name in (CONFIG, WEIGHTS):
        durable.link(job.folder / checkpoints.FINAL / name, draft / name)  # it stays, in case publishing fails
    shutil.copyfile(job.folder / METRICS, draft / METRICS)
    if (job.folder / "tensorboard").exists():
        shutil.copytree(job.folder / "tensorboard", draft / "tensorboard")
    sound = filter(checkpoints.sound_step, reversed(checkpoints.saved_steps(job.folder)))
    for saved in islice(sound, job.config.keep_checkpoints):
        for name in (CONFIG, WEIGHTS):
            durable.link(saved / name, draft / "checkpoints" / saved.name / name)
