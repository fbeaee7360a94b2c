"""What the host can pass on when the model costs nothing, as on a GPU: to a disk, to a RAM disk, and to a trainer."""

import argparse
import json
import logging
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks import measuring
from benchmarks.data_path import builder, seconds, show
from sae_pipeline.activations.batches.streamed_rows import StreamedRows
from sae_pipeline.activations.harvest.streaming import Rounds
from sae_pipeline.activations.storage.rows import check_finite
from sae_pipeline.activations.storage.stream import Stream
from sae_pipeline.config.loading import parse_project
from sae_pipeline.datasets.reader import DatasetUnits
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.models.batcher import InputBatcher
from sae_pipeline.models.loading import load_adapter
from sae_pipeline.models.provenance import Provenance
from testbed import tiny

WIDTH = 768
CONTEXT = 128
BATCH = 4096
WINDOWS = 128
"""A GPU's default batch has that many windows."""
_MODEL = f"""
import torch

class Free(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.site, self.rows = torch.nn.Identity(), torch.randn({CONTEXT}, {WIDTH}).half().repeat({WINDOWS}, 1)

    def forward(self, ids, attention_mask):
        return self.site(self.rows[: ids.numel()].view(*ids.shape, -1))
"""


def _project(root: Path, rows: int, **harvest: object) -> measuring.Job:
    """The model hands over float16, as a GPU does."""
    (root / "free.py").write_text(_MODEL)
    tiny.save_tokenizer(root / "tokenizer")
    prose = tiny.prose(0, 1_000_000)
    with (root / "text.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": f"{at} {prose[at * 61 :][:3000]}"}) + "\n" for at in range(rows // 500))
    text = {"kind": "text", "path": "text.jsonl", "tokenizer": "tokenizer", "context": CONTEXT, "max_tokens": rows}
    site = {"dataset": "text", "model": "free:Free", "batch_size": WINDOWS, "precision": "float32", **harvest}
    return {"datasets": {"text": text}, "activations": {"lm": site | {"sites": {"x": "site"}}}}


def _megabytes_per_second(size: int, *works: Callable[[], object]) -> list[float]:
    """The works take turns, so that a burst of load falls on all."""
    times = [[seconds(work) for work in works] for _ in range(5)]
    return [size / 1e6 / statistics.median(own) for own in zip(*times, strict=True)]


def harvest(root: Path, rows: int, name: str) -> None:
    build = builder(_project(root, rows), root)
    build("files/text", "datasets/text", "shards/lm")
    size = sum(tar.stat().st_size for tar in (root / "artifacts/shards/lm/").glob("*/*/*.tar"))
    block = np.random.default_rng(0).bytes(1 << 22)

    def write() -> None:
        with tempfile.TemporaryFile(dir=root, buffering=0) as file:
            for _ in range(size // len(block)):
                file.write(block)
            os.fsync(file.fileno())

    ours, plain = _megabytes_per_second(size, lambda: build("shards/lm", force=True), write)
    show(f"Harvest to {name}, MB/s", ours, "a plain write with fsync", plain)


def stream(root: Path, rows: int) -> None:
    """The calls of a shared pass, from the dataset to one SAE's batches."""
    settings = _project(root, rows, cache=False)
    builder(settings, root)("files/text", "datasets/text", "shards/lm", "memmaps/lm/x")
    project = parse_project(settings, root / "sae.yaml")
    log = logging.getLogger(__name__)
    dataset = DatasetUnits(Artifact(root / "artifacts/datasets/text"))
    memmap = Artifact(root / "artifacts/memmaps/lm/x")
    plan = Stream.read(memmap.details["stream"], root)
    sites = {"x": Provenance.read(memmap.details["source"])}
    spec = replace(sites["x"].spec(root), config=project.activations["lm"])
    rounds = Rounds(InputBatcher(spec, dataset), plan.needed)
    model = load_adapter(spec, "cpu", "float32")
    batches = plan.rows // BATCH - 1

    def ours() -> None:
        own = StreamedRows(plan, [0])
        for _ in range(batches):
            if own.held < BATCH:
                own.let_go()
                loaded = rounds.load(plan.span(own.next_visit), own.blend, None)
                found = rounds.compute(model, sites, loaded, log)["x"]
                own.receive(found)
                check_finite(found, "x")
                del found
            own.take(BATCH)

    source, target = torch.ones((2, batches, BATCH, WIDTH), dtype=torch.float16)
    rates = _megabytes_per_second(source.nbytes, ours, lambda: target.copy_(source))
    show("Streamed batches, MB/s", rates[0], "a copy in memory", rates[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--ram-disk", type=Path, default=Path("/dev/shm"), help="with room for three times the rows")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--cases", nargs="+", default=["disk", "ram", "stream"], choices=["disk", "ram", "stream"])
    flags = parser.parse_args()
    flags.work.mkdir(parents=True, exist_ok=True)
    print(measuring.hardware("cpu"), "\n\n| Work | Ours | Baseline | Its rate | Ratio |\n" + "|---" * 5 + "|")
    for case in flags.cases:
        with tempfile.TemporaryDirectory(dir=flags.ram_disk if case == "ram" else flags.work.absolute()) as scratch:
            if case == "stream":
                stream(Path(scratch), flags.rows)
            else:
                harvest(Path(scratch), flags.rows, "a RAM disk" if case == "ram" else "a disk")


if __name__ == "__main__":
    main()
