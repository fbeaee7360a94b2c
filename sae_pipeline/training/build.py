"""Building `saes/<name>`."""

import shutil
from collections.abc import Callable, Iterator
from logging import Logger
from pathlib import Path
from typing import Any

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import ConfigError, DeviceMemoryError, TrainingError
from sae_pipeline.footprint import Footprint, check_fit, passes, spread, stored_size, together
from sae_pipeline.kernels.first_use import announce
from sae_pipeline.runtime import Runtime, format_bytes
from sae_pipeline.sae.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.draft import Draft
from sae_pipeline.store.units import Table
from sae_pipeline.training import checkpoints
from sae_pipeline.training.history import METRICS
from sae_pipeline.training.identity import RECIPE_INPUT, run_name, weights_identity
from sae_pipeline.training.job import ERROR, Job, Pass, StreamedSet
from sae_pipeline.training.launch import launch, launch_pass
from sae_pipeline.training.loop import REBORN, SUMMARY, train
from sae_pipeline.training.overtaken import set_other_runs_aside
from sae_pipeline.training.shared_pass import run_pass
from sae_pipeline.training.updates import obstacle, plan_update, record_of, training_data, units_file


class SaeBuild:
    """One SAE's draft. If only held-out rows changed, it gets the checkpoint that is already trained."""

    def __init__(
        self,
        draft: Draft,
        config: SaeConfig,
        root: Path,
        memmaps: dict[str, Artifact],
        tables: dict[str, Table],
        initial: Callable[[], Path],
        log: Logger,
    ) -> None:
        """`tables` has each site's training units, and `initial` gives the folder of `init_from`."""
        self.draft, self.memmaps, self._tables, manifest = draft, memmaps, tables, draft.manifest
        data, own_code = training_data(config, memmaps), manifest.inputs.get("architecture")
        identity = manifest.parts["weights"] = weights_identity(manifest.inputs, manifest.config, data)
        metadata = rows_record(config, memmaps)
        self.job = Job(
            config=config,
            memmaps={site: memmaps[site].folder for site in config.sites},
            folder=draft.work / run_name(identity),
            project_root=root,
            metadata=metadata | ({"code": own_code} if own_code else {}),
            recipe=int(manifest.inputs.get(RECIPE_INPUT, 1)),
        )
        self.previous = next(filter(_has_checkpoint, draft.store.readable_versions(draft.key)), None)
        """The newest version that is sound."""
        continues = self._continues(log)
        previous = draft.reusable(CONFIG, WEIGHTS, METRICS)
        is_same = previous and (
            previous.manifest.parts["weights"] == identity or (continues and record_of(previous)["data"] == data)
        )
        self._kept = previous if is_same else None
        if continues and not self._kept:
            self._plan_update(identity, log)
        elif config.init_from and not self._kept:
            self.job.start = initial()
            self.job.metadata["lineage"] = {"init_from": config.init_from}
        set_other_runs_aside(draft, self.job, log)
        (self.job.folder / ERROR).unlink(missing_ok=True)
        self._finished = None if self._kept else checkpoints.sound_step(self.job.folder / checkpoints.FINAL)
        if self._kept:
            log.info(f"{draft.key}: The training rows and settings are as they were, so the weights are kept")
        elif self._finished:
            log.info(f"{draft.key}: An earlier run finished all {self._finished:,} steps, so none is trained again")

    def _continues(self, log: Logger) -> bool:
        if self.job.config.on_new_data != "continue" or self.draft.force or self.previous is None:
            return False
        sites = self.job.config.paired(self.job.config.sources[0])
        if cause := obstacle(self.previous, self.draft, [self.memmaps[site].details["width"] for site in sites]):
            log.warning(f"{self.draft.key} cannot continue, since {cause}. It is trained anew, with other numbers.")
        return not cause

    def _plan_update(self, identity: str, log: Logger) -> None:
        assert self.previous is not None
        job, parent = self.job, self.previous.manifest.files[WEIGHTS]["digest"]
        job.start, job.folder = self.previous.folder, self.draft.work / run_name(fingerprint(identity, parent))
        job.update = plan_update(self.previous, self.draft, job.config, self.memmaps, self._tables)
        fraction = job.update.new_fraction(job.config)
        job.metadata["lineage"] = {"continues": parent, "update": job.update.number, "new_fraction": fraction}
        why = f"{fraction:.1%} of the rows are new to it"
        if job.update.fvu_before is not None:
            job.metadata["lineage"]["model_moved"], why = True, "A model's weights have changed"
        log.info(f"{self.draft.key}: Continuing from the published {job.config.family}. {why}.")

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

    def footprint(self, device: str) -> Footprint:
        sizes = {source: stored_size(memmap.details) for source, memmap in self.memmaps.items()}
        return Footprint.of(self.job.config, sizes, device.startswith("cuda"))

    def run_alone(self, devices: list[str], room: int, runtime: Runtime) -> None:
        """On stored rows."""
        job, where = self.job, self.draft.key.replace("/", ".")
        check_fit(where, self.footprint(devices[0]), devices[0], room)
        announce(devices[0], runtime.log)
        if job.config.devices * job.config.cluster.nodes > 1:
            return launch(job, devices, runtime)
        try:
            train(job, devices[0], runtime)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from error

    def fill_draft(self) -> None:
        draft, manifest = self.draft, self.draft.manifest
        (draft.folder / "units").mkdir()
        for number, table in enumerate(self._tables.values()):
            durable.write_array(draft.folder / units_file(number), table["id"])
        if previous := self._kept:
            for name, record in previous.manifest.files.items():
                is_extra = name.startswith(("checkpoints/", "tensorboard/"))
                if name in (CONFIG, WEIGHTS, METRICS) or (is_extra and _is_sound(previous, name)):
                    draft.link(previous.folder / name, name, record)
            manifest.details["training"] = previous.details["training"]
            manifest.work = {"computed": 0, "reused": previous.details["training"]["rows"]}
            return
        if problem := durable.read_json(self.job.folder / ERROR):
            raise TrainingError(f"{draft.key.replace('/', '.')}: {problem}")
        _collect(self.job, draft.folder)
        summary = manifest.details["training"] = durable.read_json(self.job.folder / SUMMARY)
        summary["resumed_from_step"] = self._finished or summary["resumed_from_step"]
        reused = summary["rows"] * summary["resumed_from_step"] // summary["steps"]
        manifest.work = {"computed": summary["rows"] - reused, "reused": reused}


def rows_record(config: SaeConfig, memmaps: dict[str, Artifact]) -> dict[str, Any]:
    """What a checkpoint says of its rows."""
    sources = {site: memmaps[site].details["source"] for site in config.sites}
    paired = {"paired": {source: config.paired(source) for source in config.sources}} if config.family != "SAE" else {}
    return {"data": training_data(config, memmaps), "sources": sources, **paired}


def train_in_passes(
    trainings: dict[str, SaeBuild], sets: dict[str, StreamedSet], devices: list[str], room: int, runtime: Runtime
) -> Iterator[str]:
    """On streamed rows. Yields each key once its training has ended, well or not."""
    spans_devices = any(each.spec.config.device_map for each in sets.values())
    ranks, footprints = 1 if spans_devices else len(devices), {}
    for key, training in trainings.items():
        try:
            check_fit("it", footprint := training.footprint(devices[0]), devices[0], room)
            footprints[key] = footprint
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
        runtime.log.info(f"Pass {number} of {len(groups)}: {len(keys)} SAE{'s' * (len(keys) > 1)} on streamed rows")
        shares = spread({key: footprints[key] for key in keys}, ranks)
        shared = Pass(jobs={key: trainings[key].job for key in keys}, shares=shares, sets=sets)
        if ranks > 1:
            launch_pass(shared, devices, runtime)
        else:
            run_pass(shared, devices, runtime)
        yield from keys


def _has_checkpoint(version: Artifact) -> bool:
    """One that was imported has no history, and cannot be continued."""
    files = version.manifest.files
    return METRICS in files and not any(version.fault(name, deep=True) for name in (CONFIG, WEIGHTS, METRICS))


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
    for saved in checkpoints.saved_steps(job.folder)[::-1][: job.config.keep_checkpoints]:
        for name in (CONFIG, WEIGHTS):
            durable.link(saved / name, draft / "checkpoints" / saved.name / name)
