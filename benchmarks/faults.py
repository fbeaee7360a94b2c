"""`kill -9` at seeded random moments in every stage, from an empty store and during an update.

After each kill, every published artifact must be whole and be the old version or the new. The next run must then end
equal to a clean build, and use every segment that the killed run had finished.

    python -m benchmarks.faults --kills 105
"""

import os

# Each run is a fork of this process, which saves it the imports. A fork is safe only while no thread pool exists.
os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "NUMBA_NUM_THREADS": "1"}
os.environ |= {"NUMBA_THREADING_LAYER": "workqueue", "TOKENIZERS_PARALLELISM": "false"}

import argparse
import gc
import json
import random
import shutil
import signal
import tempfile
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from tqdm import tqdm

from sae_pipeline import open_activations, open_dataset
from sae_pipeline.config.project import Project
from sae_pipeline.engine.pipeline.maintenance import verify
from sae_pipeline.engine.pipeline.runner import run_step
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.store import Store
from sae_pipeline.stages import pipeline_of
from testbed import tiny
from testbed.workbench import Workbench


class FaultError(Exception):
    pass


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise FaultError(problem)


def write_project(root: Path) -> Project:
    bench = Workbench(root)
    model = tiny.save_gpt2(root / "model")
    tiny.write_texts(root / "text", range(10), size=600)
    harvest = {"dataset": "text", "model": model, "precision": "float32", "sites": {"resid": "transformer.h.1"}}
    sae = {"data": "lm/resid", "latents": 32, "k": 4, "rows": 4096, "batch_size": 128, "checkpoint_every": 4}
    sae |= {"eval_items": 2, "report_rows": 256}
    stream = {
        "cache": False,
        "sample_rows": 256,
        "round_rows": 512,
        "layers": "0-1",
        "sites": {"resid": "transformer.h.*"},
    }
    bench.settings = {
        "segment_mb": 0.002,
        "datasets": {"text": {"kind": "text", "path": "text", "tokenizer": model, "context": 32, "val_fraction": 0.25}},
        "activations": {"lm": harvest, "streamed": harvest | stream},
        "saes": {"s": sae, "each": sae | {"data": "streamed/resid"}},
    }
    return bench.write()


def change_data(root: Path) -> None:
    tiny.write_texts(root / "text", range(10, 18), size=600)
    (root / "text" / "text000.txt").unlink()
    (root / "text" / "text001.txt").write_text(tiny.prose(100, 600))


def build(project: Project, starting: Callable[[str], Any] = lambda key: None) -> None:
    pipeline = pipeline_of(project)
    for key, nodes in pipeline.steps.items():
        starting(key)
        run_step(pipeline, [node.key for node in nodes], Runtime(workers=2))


def forked_build(project: Project, kill_in: str | None = None, delay: float = 0) -> dict[str, float]:
    """When each step's build started, and under "" when the last ended. A kill comes `delay` after one's start."""
    require(threading.active_count() == 1, f"forking is not safe beside {threading.enumerate()}")
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            build(project, lambda key: os.write(writing, f"{key}\n".encode()))
            os.write(writing, b"\n")
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    os.close(writing)
    started = {}
    with open(reading) as keys:
        for key in map(str.strip, keys):
            started[key] = time.monotonic()
            if key == kill_in:
                time.sleep(delay)
                os.kill(child, signal.SIGKILL)
    require(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal.SIGKILL), "a build failed")
    return started


def fingerprints(project: Project) -> dict[str, str | None]:
    """Of every published artifact, each of which must be whole."""
    store = Store(project.store_path)
    found = dict[str, str | None]()
    for key in pipeline_of(project).graph:
        found[key] = None
        if os.path.lexists(store.path(key)):
            artifact = store.require(key)
            require(not any(artifact.fault(name, deep=True) for name in artifact.manifest.files), f"{key} is damaged")
            found[key] = artifact.manifest.fingerprint
    return found


def contents(project: Project) -> dict[str, Any]:
    store = project.store_path
    found: dict[str, Any] = load_file(store / "saes/s/sae_weights.safetensors")
    for layer in (0, 1):
        found[f"streamed {layer}"] = load_file(store / f"saes/each__layer{layer}/sae_weights.safetensors")["W_enc"]
    for split in ("train", "val"):
        windows = open_dataset(store / "datasets/text", split)
        found[f"{split} tokens"] = np.concatenate([windows[number] for number in range(len(windows))])
        found[f"{split} rows"] = open_activations(store / "memmaps/lm/resid", split)[:].numpy()
    metrics = json.loads((store / "evals/s/metrics.json").read_text())
    return found | {"metrics": np.array([metrics[name] for name in ("fvu", "l0", "ce_spliced")])}


def identity(path: Path) -> tuple[int, int]:
    return path.stat().st_ino, path.stat().st_mtime_ns


def finished_segments(store: Path) -> list[tuple[int, int]]:
    found = (store / ".work").rglob("segments/**/units.npy")
    return [identity(path) for path in found if not path.parent.name.startswith("open-")]


def reset(store: Path, saved: Path | None) -> None:
    shutil.rmtree(store)
    if saved:
        shutil.copytree(saved, store, symlinks=True)


def run(root: Path, kills: int, seed: int) -> dict[str, Any]:
    tqdm.monitor_interval = 0  # its monitor is a thread that never ends
    project = write_project(root)
    store = project.store_path
    saved = root / "before"
    build(project)  # here, so that the forks inherit every import and compiled kernel
    old = fingerprints(project)
    shutil.copytree(store, saved, symlinks=True)
    change_data(root)
    gc.freeze()  # or each fork's first collection would copy the whole heap

    seconds = {}
    new = {}
    for start in (saved, None):
        reset(store, start)
        times = forked_build(project)
        seconds[start] = dict(zip(times, np.diff(list(times.values())), strict=False))
        new[start] = fingerprints(project)  # features record the version before, so they differ by the start
    clean = contents(project)

    chance = random.Random(seed)
    keys = list(pipeline_of(project).steps)
    hits = Counter[str]()
    stage_hits = Counter[str]()
    tally = Counter[str]()
    while hits.total() < kills:
        key = min(keys, key=lambda key: (stage_hits[key.partition("/")[0]] > 0, hits[key]))  # each stage comes first
        start = chance.choice([saved, None])
        reset(store, start)
        delay = chance.uniform(0, seconds[start][key])
        reached = list(forked_build(project, key, delay))[-1]
        if not reached:  # it ended first
            seconds[start][key] = delay
            continue
        if reached != key:
            seconds[start][key] *= 0.8
        hits[reached] += 1
        stage_hits[reached.partition("/")[0]] += 1
        try:
            for each, found in fingerprints(project).items():
                require(found in (new[start][each], old[each] if start else None), f"{each} is neither old nor new")
            segments = finished_segments(store)
            require("" in forked_build(project), "the next run did not finish")
            require(
                fingerprints(project) == new[start] and not list(verify(pipeline_of(project), Runtime())),
                "the store is not whole",
            )
            published = {identity(path) for path in (store / ".versions").rglob("*units.npy")}
            require(published.issuperset(segments), "a finished segment was computed again")
            result = contents(project)
            for name, values in clean.items():
                require(np.allclose(result[name], values, rtol=1e-3, atol=1e-3), f"{name} is not as in a clean build")
                require(start or np.array_equal(result[name], values), f"{name} has other bytes than in a clean build")
        except FaultError as error:
            raise FaultError(f"Kill {hits.total()}, {delay:.3f} s into {key}: {error}") from None
        tally["during an update"] += start is not None
        tally["bit-identical to the clean build"] += all(np.array_equal(result[name], clean[name]) for name in clean)
        tally["finished segments reused"] += len(segments)
        tally["trainings resumed"] += Store(store).require("saes/s").details["training"]["resumed_from_step"] > 0
        streamed = Store(store).require("saes/each__layer1").details["training"]
        tally["streamed trainings resumed"] += streamed["resumed_from_step"] > 0
    return {"kills": hits.total(), "by asset": {key: hits[key] for key in keys}, **tally}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=105)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        figures = run(Path(folder), arguments.kills, arguments.seed)
    print(json.dumps(figures | {"seconds": round(time.monotonic() - began)}, indent=1))


if __name__ == "__main__":
    main()
