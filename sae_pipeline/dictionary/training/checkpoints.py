"""A run's checkpoints, and the state that makes resuming exact."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from sae_pipeline.dictionary.base import Sae
from sae_pipeline.dictionary.formats.checkpoint import CONFIG, WEIGHTS, save_sae
from sae_pipeline.dictionary.formats.tensor_files import write_tensors
from sae_pipeline.dictionary.training.cross_layer import AnyTrainer
from sae_pipeline.engine.store import durable
from sae_pipeline.engine.store.digests import digest_file
from sae_pipeline.engine.store.removal import remove_work

FORMAT = 2
"""The newest, in which each rank of a split dictionary has a file of state. Other checkpoints have 1."""
STATE = "state.safetensors"
_STATE_FILES = "state*.safetensors"
NOTE = "state.json"
FINAL = "final"
_WITH_STATE = 2


def saved_steps(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in (folder / "checkpoints").glob("step-*") if (path / NOTE).exists())


def save_step(trainer: AnyTrainer, sae: Sae | None, folder: Path, keep: int) -> None:
    """The trainer's state, and with `sae` a checkpoint that loads by itself. Every part of a split dictionary calls it.

    Only the newest two keep their state, of which the second is in case the first is damaged.
    """
    ranks = trainer.split.ranks
    scratch = folder / "checkpoints" / "unfinished"
    if ranks.number == 0:
        remove_work(folder.parent, scratch)
        scratch.mkdir(parents=True, exist_ok=True)
        if sae:
            save_sae(sae, scratch)
    ranks.wait_for_all()
    written = [_write_state(trainer, scratch), *([scratch / CONFIG, scratch / WEIGHTS] if sae else [])]
    digests = {name: digest for own in ranks.gather_objects(_flushed(written)) for name, digest in own.items()}
    if ranks.number == 0:
        note = {"format": 1 if trainer.split.is_whole else FORMAT, "step": trainer.steps_done, "digests": digests}
        durable.write_json(scratch / NOTE, note)
        _put_in_place(scratch, folder, trainer.steps_done, keep)
    ranks.wait_for_all()


def _write_state(trainer: AnyTrainer, checkpoint: Path) -> Path:
    if trainer.split.is_whole:
        write_tensors(checkpoint / STATE, trainer.state().tensors)
        return checkpoint / STATE
    from sae_pipeline.dictionary.training.split_state import save_part  # its library takes a second to import

    file = checkpoint / f"state-{trainer.split.ranks.number}.safetensors"
    save_part(trainer.state(), trainer.split, file)
    return file


def _put_in_place(scratch: Path, folder: Path, step: int, keep: int) -> None:
    target = folder / "checkpoints" / f"step-{step:09d}"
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
            for file in older.glob(_STATE_FILES):
                file.unlink()


def save_final(sae: Sae, folder: Path) -> None:
    remove_work(folder.parent, folder / FINAL)
    save_sae(sae, folder / FINAL)
    digests = _flushed([folder / FINAL / CONFIG, folder / FINAL / WEIGHTS])
    durable.write_json(folder / FINAL / NOTE, {"format": 1, "step": sae.metadata["step"], "digests": digests})


def _flushed(files: Iterable[Path]) -> dict[str, str]:
    """Their digests by name, once they are on the disk."""
    digests = {}
    for file in files:
        digests[file.name] = digest_file(file)
        durable.sync(file)
    return digests


def _note(checkpoint: Path) -> dict[str, Any] | None:
    note = durable.read_json(checkpoint / NOTE)
    is_known = isinstance(note, dict) and note.get("format") in (1, FORMAT) and {"step", "digests"} <= note.keys()
    return note if is_known else None


def _are_sound(checkpoint: Path, note: dict[str, Any], names: Iterable[str]) -> bool:
    files = (checkpoint / name for name in names)
    return all(file.exists() and digest_file(file) == note["digests"].get(file.name) for file in files)


def sound_step(checkpoint: Path) -> int | None:
    """The step that its SAE was saved at, or None unless that is there as it was written."""
    note = _note(checkpoint)
    return int(note["step"]) if note and _are_sound(checkpoint, note, (CONFIG, WEIGHTS)) else None


def resume(trainer: AnyTrainer, folder: Path, log: logging.Logger, label: str = "") -> None:
    """From the newest checkpoint that is sound. A damaged one stays until training reaches its step again."""
    ranks = trainer.split.ranks
    for saved in reversed(saved_steps(folder)):
        files = sorted(saved.glob(_STATE_FILES))
        if not files:
            continue
        note = _note(saved)
        own_names = sorted(note["digests"])[ranks.number :: ranks.count] if note else []
        if note and all(ranks.gather_objects(_are_sound(saved, note, own_names))):
            _read_state(trainer, files)
            trainer.resume_at(note["step"])
            log.info(f"{label}Resuming from the checkpoint at step {note['step']:,} of {trainer.recipe.steps:,}")
            return
        log.warning(f"{label}The checkpoint in {saved} is damaged, so training goes on from before it")


def _read_state(trainer: AnyTrainer, files: list[Path]) -> None:
    if trainer.split.is_whole and len(files) == 1:
        stored = load_file(files[0])
        for name, tensor in trainer.state().tensors.items():
            tensor.copy_(stored[name])
        return
    from sae_pipeline.dictionary.training.split_state import load_part

    load_part(trainer.state(), trainer.split, files)
