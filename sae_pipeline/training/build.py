"""Building `saes/<name>`."""

import shutil
from pathlib import Path

from sae_pipeline.config.project import Project
from sae_pipeline.errors import ConfigError
from sae_pipeline.runtime import Runtime
from sae_pipeline.sae.checkpoint import CONFIG, WEIGHTS
from sae_pipeline.store import durable
from sae_pipeline.store.artifact import Artifact
from sae_pipeline.store.digests import fingerprint
from sae_pipeline.store.draft import Draft
from sae_pipeline.training import saves
from sae_pipeline.training.history import METRICS
from sae_pipeline.training.loop import FINAL, SUMMARY, Job, train


def train_into(draft: Draft, project: Project, memmaps: dict[str, Artifact], runtime: Runtime) -> None:
    """Puts the checkpoint into the draft. If only held-out rows changed, it is the one already trained."""
    config, manifest = project.saes[draft.key.split("/")[1]], draft.manifest
    data = {source: memmaps[source].manifest.parts["train"] for source in config.sources}
    own_code = manifest.inputs.get("architecture")
    identity = manifest.parts["weights"] = fingerprint([manifest.inputs["stage"], own_code], manifest.config, data)
    previous = draft.reusable(CONFIG, WEIGHTS, METRICS)
    if previous and previous.manifest.parts["weights"] == identity:
        runtime.log.info("The training rows and settings are as they were, so the weights are kept")
        for name, record in previous.manifest.files.items():
            if name in (CONFIG, WEIGHTS, METRICS) or ("/" in name and _is_sound(previous, name)):
                draft.link(previous.folder / name, name, record)
        manifest.details["training"] = previous.details["training"]
        manifest.work = {"computed": 0, "reused": previous.details["training"]["rows"]}
        return

    for other in draft.work.glob("run-*"):
        if other.name != f"run-{identity}":
            durable.remove(other)
    metadata = {"data": data, "sources": {source: memmaps[source].details["source"] for source in config.sources}}
    job = Job(
        config=config,
        memmaps={source: memmaps[source].folder for source in config.sources},
        folder=draft.work / f"run-{identity}",
        project_root=project.root,
        metadata=metadata | ({"code": own_code} if own_code else {}),
    )
    with runtime.lease(config.devices) as devices:
        if config.devices * config.cluster.nodes > 1:
            from sae_pipeline.training.launch import launch

            launch(job, devices, runtime)
        else:
            try:
                train(job, devices[0], runtime)
            except ConfigError as error:
                raise ConfigError(f"{draft.key.replace('/', '.')}: {error}") from error
    _collect(job, draft.folder)
    summary = manifest.details["training"] = durable.read_json(job.folder / SUMMARY)
    reused = summary["rows"] * summary["resumed_from_step"] // summary["steps"]
    manifest.work = {"computed": summary["rows"] - reused, "reused": reused}


def _is_sound(previous: Artifact, name: str) -> bool:
    """Whether every file in that file's folder is, since half a checkpoint is of no use."""
    folder = name.rpartition("/")[0] + "/"
    return not any(previous.fault(each, deep=True) for each in previous.manifest.files if each.startswith(folder))


def _collect(job: Job, draft: Path) -> None:
    for name in (CONFIG, WEIGHTS):
        (job.folder / FINAL / name).rename(draft / name)
    shutil.copyfile(job.folder / METRICS, draft / METRICS)
    if (job.folder / "tensorboard").exists():
        shutil.copytree(job.folder / "tensorboard", draft / "tensorboard")
    for saved in saves.saved_steps(job.folder)[::-1][: job.config.keep_checkpoints]:
        for name in (CONFIG, WEIGHTS):
            durable.link(saved / name, draft / "checkpoints" / saved.name / name)
