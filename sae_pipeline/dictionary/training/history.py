"""The metrics file of a run."""

import json
import os
import secrets
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sae_pipeline.dictionary.training.job import Job
from sae_pipeline.engine.store import durable
from sae_pipeline.errors import ConfigError, first_line

METRICS = "metrics.jsonl"
_WANDB_RUN = "wandb.json"
Point = dict[str, float]


def read_history(folder: Path) -> list[Point]:
    """Without a last line that is still being written."""
    path = folder / METRICS
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


@contextmanager
def history_writer(job: Job, steps_done: int) -> Iterator[Callable[[Point], None]]:
    """Drops the points past `steps_done`, which an interrupted run wrote after its last checkpoint."""
    kept = [point for point in read_history(job.folder) if point["step"] <= steps_done]
    with ExitStack() as stack:
        trackers = [stack.enter_context(_tensorboard(job, steps_done))] if job.config.tensorboard else []
        trackers += [stack.enter_context(_wandb(job, steps_done))] if job.config.wandb else []
        file = stack.enter_context((job.folder / METRICS).open("w", buffering=1))
        file.write("".join(json.dumps(point) + "\n" for point in kept))

        def write(point: Point) -> None:
            file.write(json.dumps(point) + "\n")
            for track in trackers:
                track({name: value for name, value in point.items() if name != "step"}, int(point["step"]))

        yield write


@contextmanager
def _tensorboard(job: Job, steps_done: int) -> Iterator[Callable[[Point, int], object]]:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError:
        raise ConfigError("`tensorboard: true` needs the `tensorboard` extra. Install it.") from None
    with SummaryWriter(str(job.folder / "tensorboard"), purge_step=steps_done + 1) as board:
        yield lambda values, step: [board.add_scalar(name, value, step) for name, value in values.items()]


@contextmanager
def _wandb(job: Job, steps_done: int) -> Iterator[Callable[[Point, int], object]]:
    """Its run's id lies with the checkpoints, so a resumed training goes on in it, and any other gets its own."""
    try:
        import wandb
    except ImportError:
        raise ConfigError("`wandb` needs the `wandb` extra. Install it.") from None
    name = job.folder.parent.name
    entity, _, project = (job.config.wandb or "").rpartition("/")
    known = durable.read_json(job.folder / _WANDB_RUN) if steps_done else None
    if not known:  # a run takes no step that it has seen, so one that starts over would log nothing
        known = {"id": secrets.token_hex(16)}
        durable.write_json(job.folder / _WANDB_RUN, known)
    try:
        run = wandb.init(
            entity or None,
            project,
            dir=os.environ.get("WANDB_DIR") or job.project_root,
            id=known["id"],
            name=name,
            config=job.config.settings(),
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", silent=True),
        )
    except wandb.Error as error:
        raise ConfigError(f"`wandb`: {first_line(error)}. Run `wandb login`, or set WANDB_MODE=offline.") from None
    try:
        yield lambda values, step: run.log(values, step)
    finally:
        run.finish()
