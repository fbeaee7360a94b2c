"""Harvesting, converting and reading rows, each beside the plainest way to move the same data."""

import argparse
import gc
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from benchmarks import measuring
from benchmarks.rows import python_docs
from sae_pipeline import open_activations, open_dataset
from sae_pipeline.activations.batches.mixture import Mixture
from sae_pipeline.activations.harvest import build as harvest
from sae_pipeline.activations.storage.reader import Activations
from sae_pipeline.config.loading import parse_project
from sae_pipeline.engine.hardware import has_native_bfloat16
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store import durable
from sae_pipeline.kernels.choice import backend_for
from sae_pipeline.stages import pipeline_of

BATCH = 4096


def seconds(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def builder(settings: dict[str, Any], root: Path, device: str = "cpu") -> Callable[..., None]:
    from sae_pipeline.engine.pipeline.devices import lease

    project = parse_project(settings, root / "sae.yaml")
    log = logging.getLogger(__name__)

    def build(*keys: str, force: bool = False) -> None:
        runtime = Runtime(force=force, lease=lambda count: lease(device, count, root, log))
        for key in keys:
            materialize(pipeline_of(project), key, runtime)

    return build


def harvest_rates(root: Path, flags: argparse.Namespace) -> None:
    """Loading the model is left out on both sides. Writing and syncing the shards is counted on ours."""
    from transformers import AutoModel

    dataset = {"kind": "text", "path": str(flags.text.absolute()), "tokenizer": flags.model}
    site = {"dataset": "text", "model": flags.model, "max_rows": flags.harvest_rows, "sites": {"x": "transformer.h.5"}}
    build = builder({"datasets": {"text": dataset}, "activations": {"lm": site}}, root, flags.device)
    load = harvest.load_adapter
    loaded = {}
    harvest.load_adapter = lambda spec, *how: loaded.get(how) or loaded.setdefault(how, load(spec, *how))
    build("files/text", "datasets/text", "shards/lm")
    ours = flags.harvest_rows / seconds(lambda: build("shards/lm", force=True))
    harvest.load_adapter = load

    model = AutoModel.from_pretrained(flags.model, dtype=torch.float32).to(flags.device)
    model.h = model.h[:6]
    model.ln_f = torch.nn.Identity()
    windows = (window for window in open_dataset(root / "artifacts/datasets/text") if len(window) == 128)
    batches = torch.stack(list(islice(windows, flags.harvest_rows // 127))).split(128 if flags.device == "cuda" else 16)
    for autocast in (True, False):
        emulated = autocast and not has_native_bfloat16(flags.device)  # then a whole batch takes minutes
        with torch.no_grad(), torch.autocast(flags.device, torch.bfloat16, autocast):

            def plain(batch: torch.Tensor) -> None:
                model(batch.to(flags.device), use_cache=False).last_hidden_state[:, 1:].half().cpu()

            plain(batches[0][:1])
            rows = 0
            spent = 0.0
            for batch in batches[0].split(1) if emulated else batches:
                rows += len(batch) * 127
                spent += seconds(lambda: plain(batch))  # noqa: B023
                if spent > 10:
                    break
        precision = ("bf16-autocast" if autocast else "float32") + " (emulated)" * emulated
        show("Harvest, rows/s", ours, f"plain {precision} loop", rows / spent)
    show("Harvest, rows/s", ours, "its matrix products alone", _product_rate(model, batches[0], flags.device))


@torch.no_grad()
def _product_rate(model: torch.nn.Module, batch: torch.Tensor, device: str) -> float:
    """Each of a block's four weights by the fastest routine, in the precision that a harvest would take."""
    dtype = torch.bfloat16 if has_native_bfloat16(device) else torch.float32
    total = 0.0
    for weight in (each.to(dtype) for each in model.h[0].parameters() if each.ndim == 2):
        x, out = (torch.randn((batch.numel(), size), device=device, dtype=dtype) for size in weight.shape)
        routines = (
            partial(torch.mm, x, weight, out=out),
            partial(backend_for(x.device).product, x, weight.T.contiguous()),
        )
        total += min(measuring.median_ms(routine, device, 9) for routine in routines)
    return len(batch) * 127 / (len(model.h) * total / 1000)


def drop_from_cache(paths: Iterable[Path]) -> None:
    gc.collect()  # mapped pages cannot be dropped
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def storage_rates(root: Path, gigabytes: float) -> None:
    """On `pixels` rows of width 768, which cost almost nothing to make."""
    (root / "images").mkdir()
    for number in range(int(gigabytes * 1e9 / (4096 * 1536))):
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (64, 64, 3), np.uint8)).save(
            root / f"images/{number}.png"
        )
    dataset = {"kind": "images", "path": "images", "resolutions": [1024], "resize": "nearest_exact"}
    build = builder(
        {"datasets": {"i": dataset}, "activations": {"p": {"dataset": "i", "model": "pixels", "patch_size": 16}}}, root
    )
    build("files/i", "datasets/i", "shards/p", "memmaps/p/patches")
    tars = list((root / "artifacts/shards/p/").glob("*/*/*.tar"))
    megabytes = sum(tar.stat().st_size for tar in tars) / 1e6

    def copy() -> None:
        with tempfile.TemporaryDirectory(dir=root) as target:
            for tar in tars:
                durable.sync(Path(shutil.copy(tar, target)))

    pairs = [(seconds(lambda: build("memmaps/p/patches", force=True)), seconds(copy)) for _ in range(3)]
    ours, copied = megabytes / np.median(pairs, 0)
    show("Shards to memmaps, MB/s", ours, "copy with fsync", copied)

    memmap = root / "artifacts/memmaps/p/patches"
    files = sorted(memmap.glob("train/*.npy"))

    def epoch_rate(rows: Activations, shuffle_rows: int) -> float:
        mixture = Mixture({"x": rows}, {"x": BATCH}, 0, shuffle_rows, 262_144)
        count = len(rows) // BATCH
        return count * BATCH / seconds(lambda: sum(1 for _ in mixture.iterate(0, count, "cpu")))

    warm = open_activations(memmap)
    ours, per_row = np.median([(epoch_rate(warm, 1 << 40), per_row_rate(files[0])) for _ in range(6)][1:], 0)
    show("Warm batches, rows/s", ours, "per-row DataLoader", per_row)
    del warm
    pairs = []
    for _ in range(5):
        drop_from_cache(files)
        sequential = (
            sum(file.stat().st_size for file in files) / 1e6 / seconds(lambda: [read_through(file) for file in files])
        )
        drop_from_cache(files)
        pairs.append((epoch_rate(open_activations(memmap), 1) * 1536 / 1e6, sequential))
    ours, sequential = np.median(pairs, 0)
    show("Cold batches above shuffle_rows, MB/s", ours, "sequential read", sequential)


def read_through(path: Path) -> None:
    buffer = bytearray(1 << 22)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def per_row_rate(path: Path) -> float:
    class PerRow(torch.utils.data.Dataset):
        rows = np.load(path, "r")

        def __len__(self) -> int:
            return len(self.rows)

        def __getitem__(self, index: int) -> torch.Tensor:
            return torch.from_numpy(np.array(self.rows[index]))

    loader = torch.utils.data.DataLoader(PerRow(), BATCH, shuffle=True)
    return len(loader.dataset) / [seconds(lambda: sum(1 for _ in loader)) for _ in range(2)][1]


def show(work: str, ours: float, baseline: str, theirs: float) -> None:
    print(f"| {work} | {ours:,.0f} | {baseline} | {theirs:,.0f} | {ours / theirs:.2f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a folder of text, in place of Python's documentation")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--harvest-rows", type=int, default=32768)
    parser.add_argument("--gigabytes", type=float, default=2, help="of rows to convert and read")
    parser.add_argument("--cases", nargs="+", default=["harvest", "storage"], choices=["harvest", "storage"])
    flags = parser.parse_args()
    flags.text = flags.text or python_docs(flags.work)
    flags.work.mkdir(parents=True, exist_ok=True)
    print(measuring.hardware(flags.device), "\n\n| Work | Ours | Baseline | Its rate | Ratio |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory(dir=flags.work.absolute()) as scratch:
        if "harvest" in flags.cases:
            harvest_rates(Path(scratch), flags)
        if "storage" in flags.cases:
            storage_rates(Path(scratch), flags.gigabytes)


if __name__ == "__main__":
    main()
