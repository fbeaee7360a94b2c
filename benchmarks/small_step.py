"""What training a small SAE costs beyond imports and steps, in a process of its own as under Dagster."""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import measuring
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.runtime import Runtime
from testbed import tiny
from testbed.workbench import Workbench

_SETTINGS = {
    "activations": {"rows": {"arrays": {"x": "rows.npy"}}},
    "saes": {"s": {"data": "rows/x", "latents": 2048, "k": 16, "rows": 65536}},
}


def _project(root: Path) -> Workbench:
    bench = Workbench(root)
    bench.settings = _SETTINGS
    return bench


def timed(job: measuring.Job) -> measuring.Job:
    before = set(sys.modules)
    for name in job["modules"]:
        importlib.import_module(name)
    step = Trainer.step
    spent = []

    def noted(*arguments: object) -> None:
        start = time.perf_counter()
        step(*arguments)
        spent.append(time.perf_counter() - start)

    Trainer.step = noted
    start = time.perf_counter()
    _project(Path(job["root"])).materialize("saes/s", Runtime(force=True))
    own = time.perf_counter() - start - statistics.median(spent) * len(spent)
    modules = [name for name, module in sys.modules.items() if name not in before and getattr(module, "__file__", None)]
    return {"own": own, "modules": modules}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="?", help=argparse.SUPPRESS)
    if parser.parse_args().jobs:
        return measuring.serve({"timed": timed})
    with tempfile.TemporaryDirectory() as root:
        np.save(Path(root, "rows.npy"), tiny.planted_rows(65536, width=256, features=1024, active=16)[0])
        _project(Path(root)).build("memmaps")
        runs = [{"task": "timed", "device": "cpu", "root": root, "modules": []}]
        for _ in range(4):  # the first tells the others what to import beforehand
            runs += measuring.run_jobs(sys.executable, "benchmarks.small_step", runs[-1:])
    print(f"{measuring.hardware('cpu')}\nOur own: {statistics.median(run['own'] for run in runs[2:]):.2f} s")


if __name__ == "__main__":
    main()
