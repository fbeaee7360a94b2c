"""Building `saes/<name>`."""

import shutil
from collections.abc import Iterator
from logging import Logger
from pathlib import Path

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import ConfigError, DeviceMemoryError, TrainingError
from sae_pipeline.footprint import Footprint, check_fit, passes, spread, stored_size, together
from sae_pipeline.runtime import Runtime, format_bytes
from sae_pipeline.sae.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.draft import Draft
from sae_pipeline.training import checkpoints
from sae_pipeline.training.history import METRICS
from sae_pipeline.training.identity import RECIPE_INPUT, run_name, weights_identity
from sae_pipeline.training.job import ERROR, Job, Pass, StreamedSet
from sae_pipeline.training.launch import launch, launch_pass
from sae_pipeline.training.loop import SUMMARY, train
from sae_pipeline.training.overtaken import set_other_runs_aside
from sae_pipeline.training.shared_pass import run_pass


class SaeBuild:
    """One SAE's draft. If only held-out rows changed, it gets the checkpoint that is already trained."""

    def __init__(self, draft: Draft, config: SaeConfig, root: Path, memmaps: dict[str, Artifact], log: Logger) -> None:
        self.draft, self.memmaps, manifest = draft, memmaps, draft.manifest
        data = {source: memmaps[source].manifest.parts["train"] for source in config.sources}
        own_code = manifest.inputs.get("architecture")
        identity = manifest.parts["weights"] = weights_identity(manifest.inputs, manifest.config, data)
        metadata = {"data": data, "sources": {source: memmaps[source].details["source"] for source in config.sources}}
        self.job = Job(
            config=config,
            memmaps={source: memmaps[source].folder for source in config.sources},
            folder=draft.work / run_name(identity),
            project_root=root,
            metadata=metadata | ({"code": own_code} if own_code else {}),
            recipe=int(manifest.inputs.get(RECIPE_INPUT, 1)),
        )
        set_other_runs_aside(draft, self.job, log)
        (self.job.folder / ERROR).unlink(missing_ok=True)
        previous = draft.reusable(CONFIG, WEIGHTS, METRICS)
        self._kept = previous if previous and previous.manifest.parts["weights"] == identity else None
        self._finished = None if self._kept else checkpoints.sound_step(self.job.folder / checkpoints.FINAL)
        if self._kept:
            log.info(f"{draft.key}: The training rows and settings are as they were, so the weights are kept")
        elif self._finished:
            log.info(f"{draft.key}: An earlier run finished all {self._finished:,} steps, so none is trained again")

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
        if job.config.devices * job.config.cluster.nodes > 1:
            return launch(job, devices, runtime)
        try:
            train(job, devices[0], runtime)
        except ConfigError as error:
            raise ConfigError(f"{where}: {error}") from error

    def fill_draft(self) -> None:
        draft, manifest = self.draft, self.draft.manifest
        if previous := self._kept:
            for name, record in previous.manifest.files.items():
                if name in (CONFIG, WEIGHTS, METRICS) or ("/" in name and _is_sound(previous, name)):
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
    for number, keys in enumerate(groups, 1):
        runtime.log.info(f"Pass {number} of {len(groups)}: {len(keys)} SAE{'s' * (len(keys) > 1)} on streamed rows")
        shares = spread({key: footprints[key] for key in keys}, ranks)
        shared = Pass(jobs={key: trainings[key].job for key in keys}, shares=shares, sets=sets)
        if ranks > 1:
            launch_pass(shared, devices, runtime)
        else:
            run_pass(shared, devices, runtime)
        yield from keys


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
