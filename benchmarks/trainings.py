"""Trainings of either side that are kept on the disk, so that a second run does only what is missing."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import measuring
from benchmarks.measuring import Job
from sae_pipeline import Sae, load_sae


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python of the peers' environment")
    parser.add_argument("--work", type=Path, default=Path("bench-work"), help="delete `ours/` there after a change")
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--sides", nargs="+", default=["saelens", "ours"], choices=["saelens", "ours"])


def trained(side: str, case: str, shape: Job, settings: Job, flags: argparse.Namespace) -> Job:
    """The job, whose checkpoint is in `out`. `shape` has the case's rows and sizes."""
    label = "-".join([case, *(f"{key}={value}" for key, value in settings.items())])
    out = (flags.work / side / label).absolute()
    if not (out / "job.json").exists():
        job = {"task": "train", "out": out, "device": flags.device} | shape | settings
        program = (sys.executable, "benchmarks.ours") if side == "ours" else (flags.peers, "benchmarks.peers")
        (result,) = measuring.run_jobs(*program, [job])
        (out / "job.json").write_text(json.dumps(result))
    return json.loads((out / "job.json").read_text()) | {"out": out}


def scored(run: Job, name: str, score: Callable[[Sae], Job]) -> Job:
    """The run, with the scores that go by that name."""
    saved = run["out"] / f"{name}.json"
    if not saved.exists():
        saved.write_text(json.dumps(score(load_sae(run["out"], run["device"]))))
    return run | json.loads(saved.read_text())


def spread(runs: list[Job], key: str, form: str) -> str:
    """The mean over seeds, and the standard deviation."""
    values = [run[key] for run in runs]
    deviation = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{form}}{deviation}"


def chosen_settings(run: Job) -> str:
    return "".join(f", {key} {run[key]:g}" for key in ("lr", "aux", "dead_window") if key in run)
