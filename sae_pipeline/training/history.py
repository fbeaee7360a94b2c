"""The metrics file of a run."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sae_pipeline.errors import ConfigError

METRICS = "metrics.jsonl"
Point = dict[str, float]


def read_history(folder: Path) -> list[Point]:
    """Without a last line that is still being written."""
    path = folder / METRICS
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@contextmanager
def history_writer(folder: Path, steps_done: int, tensorboard: bool) -> Iterator[Callable[[Point], None]]:
    """Drops the points past `steps_done`, which an interrupted run wrote after its last checkpoint."""
    kept = [point for point in read_history(folder) if point["step"] <= steps_done]
    with ExitStack() as stack:
        board = None
        if tensorboard:
            try:
                from torch.utils.tensorboard import SummaryWriter
            except ImportError:
                raise ConfigError("`tensorboard: true` needs the `tensorboard` extra. Install it.") from None
            board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1))
        file = stack.enter_context((folder / METRICS).open("w", buffering=1))
        file.write("".join(json.dumps(point) + "\n" for point in kept))

        def write(point: Point) -> None:
            file.write(json.dumps(point) + "\n")
            for name in point.keys() - {"step"} if board else ():
                board.add_scalar(name, point[name], point["step"])  # type: ignore[union-attr]

        yield write
