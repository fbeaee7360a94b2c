"""Building `saes/<name>`."""

import shutil
from pathlib import Path

from sae_pipeline.config.saes import SaeConfig
from sae_pipeline.errors import ConfigError
from sae_pipeline.runtime import Runtime
from sae_pipeline.sae.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.draft import Draft
from sae_pipeline.training import checkpoints
from sae_pipeline.training.history import METRICS
from sae_pipeline.training.launch import launch
from sae_pipeline.training.loop import SUMMARY, Job, train
from sae_pipeline.training.overtaken import set_other_runs_aside


def train_into(draft: Draft, config: SaeConfig, root: Path, memmaps: dict[str, Artifact], runtime: Runtime) -> None:
    """Puts the checkpoint into the draft. If only held-out rows changed, it is the one already trained."""
    manifest = draft.manifest
    data = {source: memmaps[source].manifest.parts["train"] for source in config.sources}
    own_code = manifest.inputs.get("architecture")
    identity = manifest.parts["weights"] = fingerprint([manifest.inputs["stage"], own_code], manifest.config, data)
    metadata = {"data": data, "sources": {source: memmaps[source].details["source"] for source in config.sources}}
    job = Job(
        config=config,
        memmaps={source: memmaps[source].folder for source in config.sources},
        folder=draft.work / f"run-{identity}",
        project_root=root,
        metadata=metadata | ({"code": own_code} if own_code else {}),
    )
    set_other_runs_aside(draft, job, runtime.log)
    previous = draft.reusable(CONFIG, WEIGHTS, METRICS)
    if previous and previous.manifest.parts["weights"] == identity:
        runtime.log.info("The training rows and settings are as they were, so the weights are kept")
        for name, record in previous.manifest.files.items():
            if name in (CONFIG, WEIGHTS, METRICS) or ("/" in name and _is_sound(previous, name)):
                draft.link(previous.folder / name, name, record)
        manifest.details["training"] = previous.details["training"]
        manifest.work = {"computed": 0, "reused": previous.details["training"]["rows"]}
        return

    if finished := checkpoints.sound_step(job.folder / checkpoints.FINAL):
        runtime.log.info(f"An earlier run finished all {finished:,} steps, so none is trained again")
    else:
        _run(job, draft.key, runtime)
    _collect(job, draft.folder)
    summary = manifest.details["training"] = durable.read_json(job.folder / SUMMARY)
    summary["resumed_from_step"] = finished or summary["resumed_from_step"]
    reused = summary["rows"] * summary["resumed_from_step"] // summary["steps"]
    manifest.work = {"computed": summary["rows"] - reused, "reused": reused}


def _run(job: Job, key: str, runtime: Runtime) -> None:
    with runtime.lease(job.config.devices) as devices:
        if job.config.devices * job.config.cluster.nodes > 1:
            return launch(job, devices, runtime)
        try:
            train(job, devices[0], runtime)
        except ConfigError as error:
            raise ConfigError(f"{key.replace('/', '.')}: {error}") from error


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
