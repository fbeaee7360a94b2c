"""Intermediate checkpoints, and the state that makes resuming exact."""

import logging
from pathlib import Path

from safetensors.torch import load_file

from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.checkpoint import save_sae, write_tensors
from sae_pipeline.store import durable
from sae_pipeline.store.digests import digest_file
from sae_pipeline.training.step import Trainer

FORMAT = 1
STATE, NOTE = "state.safetensors", "state.json"


def saved_steps(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / "checkpoints").glob("step-*"))


def save_step(trainer: Trainer, sae: Sae, folder: Path, keep: int) -> None:
    """A checkpoint that loads by itself, with the trainer's state beside it in the newest."""
    scratch, target = folder / "checkpoints" / "unfinished", folder / "checkpoints" / f"step-{trainer.steps_done:09d}"
    durable.remove(scratch)
    save_sae(sae, scratch)
    write_tensors(scratch / STATE, trainer.state())
    digests = {path.name: digest_file(path) for path in scratch.iterdir()}
    for name in digests:
        durable.sync(scratch / name)
    durable.write_json(scratch / NOTE, {"format": FORMAT, "step": trainer.steps_done, "digests": digests})
    durable.remove(target)
    scratch.rename(target)
    durable.sync(target.parent)
    for age, older in enumerate(reversed(saved_steps(folder)[:-1]), 1):
        for name in (NOTE, STATE):
            (older / name).unlink(missing_ok=True)
        if age >= keep:
            durable.remove(older.rename(scratch))


def resume(trainer: Trainer, folder: Path, log: logging.Logger) -> None:
    for saved in saved_steps(folder)[-1:]:
        note = durable.read_json(saved / NOTE) or {}
        digests = note.get("digests", {}).items()
        if note.get("format") == FORMAT and all(
            (saved / n).exists() and digest_file(saved / n) == d for n, d in digests
        ):
            trainer.restore(load_file(saved / STATE), note["step"])
            log.info(f"Resuming from the checkpoint at step {note['step']:,} of {trainer.recipe.steps:,}")
        else:
            log.warning(f"The checkpoint in {saved} is damaged, so training starts again")
            durable.remove(saved.parent)
