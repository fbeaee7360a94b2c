"""A run's checkpoints, and the state that makes resuming exact."""

import logging
from collections.abc import Container
from pathlib import Path

from safetensors.torch import load_file

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS, save_sae
from sae_pipeline.dictionary.formats.tensor_files import write_tensors
from sae_pipeline.dictionary.training.cross_layer import AnyTrainer
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.removal import remove_work

FORMAT = 1
STATE = "state.safetensors"
NOTE = "state.json"
FINAL = "final"
_WITH_STATE = 2


def saved_steps(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in (folder / "checkpoints").glob("step-*") if (path / CONFIG).exists())


def save_step(trainer: AnyTrainer, sae: Sae, folder: Path, keep: int) -> None:
    """A checkpoint that loads by itself. The newest two have the trainer's state, in case one is damaged."""
    scratch = folder / "checkpoints" / "unfinished"
    target = folder / "checkpoints" / f"step-{trainer.steps_done:09d}"
    remove_work(folder.parent, scratch)
    save_sae(sae, scratch)
    write_tensors(scratch / STATE, trainer.state())
    _seal(scratch, trainer.steps_done)
    remove_work(folder.parent, target)
    if target.exists():  # with a person's files
        target.rename(durable.sibling(target))
    scratch.rename(target)
    durable.sync(target.parent)
    earlier = [saved for saved in saved_steps(folder) if saved < target]
    for age, older in enumerate(reversed(earlier), 1):
        if age >= max(keep, _WITH_STATE):
            remove_work(folder.parent, older)
        elif age >= _WITH_STATE:
            (older / STATE).unlink(missing_ok=True)


def save_final(sae: Sae, folder: Path) -> None:
    remove_work(folder.parent, folder / FINAL)
    save_sae(sae, folder / FINAL)
    _seal(folder / FINAL, sae.metadata["step"])


def sound_step(checkpoint: Path, *, without: Container[str] = ()) -> int | None:
    """The step that it was saved at, or None unless its files are as they were written."""
    note = durable.read_json(checkpoint / NOTE)
    if not isinstance(note, dict) or note.get("format") != FORMAT or not {"step", "digests"} <= note.keys():
        return None
    for name, digest in note["digests"].items():
        if name not in without and not ((checkpoint / name).exists() and digest_file(checkpoint / name) == digest):
            return None
    return int(note["step"])


def has_sound_weights(checkpoint: Path) -> bool:
    return sound_step(checkpoint, without=[STATE]) is not None


def resume(trainer: AnyTrainer, folder: Path, log: logging.Logger, label: str = "") -> None:
    """From the newest checkpoint that is sound. A damaged one stays until training reaches its step again."""
    for saved in reversed(saved_steps(folder)):
        if not (saved / STATE).exists():
            continue
        step = sound_step(saved)
        if step:
            trainer.restore(load_file(saved / STATE), step)
            log.info(f"{label}Resuming from the checkpoint at step {step:,} of {trainer.recipe.steps:,}")
            return
        log.warning(f"{label}The checkpoint in {saved} is damaged, so training goes on from before it")


def _seal(checkpoint: Path, step: int) -> None:
    digests = {path.name: digest_file(path) for path in checkpoint.iterdir() if path.name in (CONFIG, WEIGHTS, STATE)}
    for name in digests:
        durable.sync(checkpoint / name)
    durable.write_json(checkpoint / NOTE, {"format": FORMAT, "step": step, "digests": digests})
