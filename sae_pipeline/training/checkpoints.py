"""A run's checkpoints, and the state that makes resuming exact."""

import logging
from pathlib import Path

from safetensors.torch import load_file

from sae_pipeline.sae.base import Sae
from sae_pipeline.sae.checkpoint import save_sae
from sae_pipeline.sae.tensor_files import write_tensors
from sae_pipeline.store import durable
from sae_pipeline.store.digests import digest_file
from sae_pipeline.training.step import Trainer

FORMAT = 1
STATE, NOTE, FINAL = "state.safetensors", "state.json", "final"


def saved_steps(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted((folder / "checkpoints").glob("step-*"))


def save_step(trainer: Trainer, sae: Sae, folder: Path, keep: int) -> None:
    """A checkpoint that loads by itself, with the trainer's state beside it in the newest."""
    scratch, target = folder / "checkpoints" / "unfinished", folder / "checkpoints" / f"step-{trainer.steps_done:09d}"
    durable.remove(scratch)
    save_sae(sae, scratch)
    write_tensors(scratch / STATE, trainer.state())
    _seal(scratch, trainer.steps_done)
    durable.remove(target)
    scratch.rename(target)
    durable.sync(target.parent)
    for age, older in enumerate(reversed(saved_steps(folder)[:-1]), 1):
        for name in (NOTE, STATE):
            (older / name).unlink(missing_ok=True)
        if age >= keep:
            durable.remove(older.rename(scratch))


def save_final(sae: Sae, folder: Path) -> None:
    durable.remove(folder / FINAL)
    save_sae(sae, folder / FINAL)
    _seal(folder / FINAL, sae.metadata["step"])


def sound_step(checkpoint: Path) -> int | None:
    """The step that it was saved at, or None unless it is as it was written."""
    note = durable.read_json(checkpoint / NOTE) or {}
    digests = note.get("digests", {}).items()
    whole = all((checkpoint / name).exists() and digest_file(checkpoint / name) == digest for name, digest in digests)
    return note["step"] if note.get("format") == FORMAT and whole else None


def resume(trainer: Trainer, folder: Path, log: logging.Logger, label: str = "") -> None:
    for saved in saved_steps(folder)[-1:]:
        if step := sound_step(saved):
            trainer.restore(load_file(saved / STATE), step)
            log.info(f"{label}Resuming from the checkpoint at step {step:,} of {trainer.recipe.steps:,}")
        else:
            log.warning(f"The checkpoint in {saved} is damaged, so training starts again")
            durable.remove(saved.parent)


def _seal(checkpoint: Path, step: int) -> None:
    digests = {path.name: digest_file(path) for path in checkpoint.iterdir()}
    for name in digests:
        durable.sync(checkpoint / name)
    durable.write_json(checkpoint / NOTE, {"format": FORMAT, "step": step, "digests": digests})
