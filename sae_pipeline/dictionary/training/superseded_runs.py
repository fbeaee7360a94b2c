"""Unfinished trainings whose rows or settings have changed since. Hours may lie in one, so only `gc` removes it."""

import logging
import re
from pathlib import Path
from typing import Any

from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import CONFIG
from sae_pipeline.dictionary.registry import BUILT_IN
from sae_pipeline.dictionary.training import checkpoints
from sae_pipeline.dictionary.training.job import Job
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.draft import Draft
from sae_pipeline.engine.store.removal import remove_work

_RUN_NAME = re.compile(r"run-[0-9a-f]{32}")


def set_other_runs_aside(draft: Draft, job: Job, log: logging.Logger) -> None:
    """Also brings the job's own run back, if that was set aside and its inputs have returned.

    A forced build resumes it too: a run's name stands for all that decides its weights.
    """
    aside = draft.store.set_aside(draft.key)
    for run in sorted(draft.work.glob("run-*")):
        if run == job.folder or not _RUN_NAME.fullmatch(run.name):
            continue
        saved = [*checkpoints.saved_steps(run), run / checkpoints.FINAL]
        last = next((each for each in reversed(saved) if (each / CONFIG).exists()), None)
        if last is None:
            remove_work(draft.work, run)
            continue
        record = (durable.read_json(last / CONFIG) or {}).get("metadata", {}).get("sae_pipeline", {})
        cause = _what_changed(record, job)
        target = _move(run, aside / run.name) / last.relative_to(run)
        log.warning(
            f"Set aside an unfinished training of {draft.key} at step {record.get('step', 0):,}, since {cause}. "
            f"`load_sae` opens {target} until `sae-pipeline gc` removes it."
        )
    if not job.folder.exists() and (aside / job.folder.name).exists():
        _move(aside / job.folder.name, job.folder)
        log.info("Taking up the training that was set aside, since its rows and settings are back")


def _move(run: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    remove_work(target.parent, target)
    if target.exists():  # with a person's files
        target.rename(durable.sibling(target))
    return run.rename(target)


def _what_changed(record: dict[str, Any], job: Job) -> str:
    before = record.get("config", {})
    now = job.config.model_dump(mode="json", exclude_none=True)
    now = dict(BUILT_IN.get(job.config.architecture, Sae).defaults.recorded) | now
    changed = [f"`{key}`" for key in Training.model_fields if before.get(key) != now.get(key)]
    rows = record.get("data", {})
    changed += [f"the training rows of {name}" for name, part in job.metadata["data"].items() if rows.get(name) != part]
    changed += ["the architecture's code"] if record.get("code") != job.metadata.get("code") else []
    changed += ["`data`"] if rows.keys() - job.metadata["data"].keys() else []
    return f"{' and '.join(changed) or 'how it is trained'} changed"
