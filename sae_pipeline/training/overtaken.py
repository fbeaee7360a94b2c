"""Unfinished trainings whose rows or settings have changed since. Hours may lie in one, so only `gc` removes it."""

import logging
from pathlib import Path
from typing import Any

from sae_pipeline.config.saes import Training
from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.checkpoint import CONFIG
from sae_pipeline.sae.registry import BUILT_IN
from sae_pipeline.store import durable
from sae_pipeline.store.draft import Draft
from sae_pipeline.training import checkpoints
from sae_pipeline.training.job import Job


def set_other_runs_aside(draft: Draft, job: Job, log: logging.Logger) -> None:
    """Also brings the job's own run back, if that was set aside and its inputs have returned."""
    aside = draft.store.set_aside(draft.key)
    for run in sorted(draft.work.glob("run-*")):
        if run == job.folder and not draft.force:
            continue
        saved = [*checkpoints.saved_steps(run), run / checkpoints.FINAL]
        if (last := next((each for each in reversed(saved) if (each / CONFIG).exists()), None)) is None:
            durable.remove(run)
            continue
        record = (durable.read_json(last / CONFIG) or {}).get("metadata", {}).get("sae_pipeline", {})
        cause = "the build is forced" if run == job.folder else _what_changed(record, job)
        target = _move(run, aside / run.name) / last.relative_to(run)
        log.warning(
            f"Set aside an unfinished training of {draft.key} at step {record.get('step', 0):,}, since {cause}. "
            f"`load_sae` opens {target} until `sae-pipeline gc` removes it."
        )
    if not draft.force and not job.folder.exists() and (aside / job.folder.name).exists():
        _move(aside / job.folder.name, job.folder)
        log.info("Taking up the training that was set aside, since its rows and settings are back")


def _move(run: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    durable.remove(target)
    return run.rename(target)


def _what_changed(record: dict[str, Any], job: Job) -> str:
    before, now = record.get("config", {}), job.config.model_dump(mode="json", exclude_none=True)
    now = dict(BUILT_IN.get(job.config.architecture, Sae).defaults.recorded) | now
    changed = [f"`{key}`" for key in Training.model_fields if before.get(key) != now.get(key)]
    rows = record.get("data", {})
    changed += [f"the training rows of {name}" for name, part in job.metadata["data"].items() if rows.get(name) != part]
    changed += ["the architecture's code"] if record.get("code") != job.metadata.get("code") else []
    return f"{' and '.join(changed) or '`data`'} changed"
