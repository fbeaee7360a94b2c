"""From text to TopK SAEs, beside sparsify's and SAELens's own trainers. Each run is a fresh process.

A rate is the difference in tokens of two runs over their difference in time. Start-up is what that leaves of a run.
"""

import argparse
import importlib.util
import logging
import os
import shutil
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks import measuring
from benchmarks.measuring import Job
from benchmarks.rows import python_docs
from sae_pipeline.engine.pipeline.devices import lease
from sae_pipeline.engine.runtime import Runtime
from testbed.workbench import Workbench

CASES = {"layers": {"layers": [0, 1, 2, 3, 4, 5], "seeds": [0]}, "sweep": {"layers": [2], "seeds": [0, 1, 2, 3]}}
"""The sweep is of seeds, since sparsify can share a pass among no others."""
SHAPE = {"latents": 12288, "k": 32, "batch_size": 4096}
STEPS = {"cpu": {"ours": (8, 24), "sparsify": (2, 8), "SAELens": (1, 4)}}
_SHORT_STEPS = 4
STEPS["cuda"] = {"ours": (64, 512), "sparsify": (32, 256), "SAELens": (32, 160)}


def on(device: str, bench: Workbench) -> Runtime:
    return Runtime(lease=lambda count: lease(device, count, bench.store, logging.getLogger(__name__)))


def project(job: Job) -> Workbench:
    """The default sample would be all of so short a run, and double the model's work."""
    bench = Workbench(Path(job["work"], f"whole-job-{job['steps']}"))
    text = {"kind": "text", "path": job["text"], "tokenizer": job["model"], "val_fraction": 0.04}
    harvest = {"dataset": "text", "model": job["model"], "cache": False, "sample_rows": 8192, "max_val_rows": 1024}
    bench.settings = {
        "datasets": {"text": text | {"max_tokens": round(1.06 * job["steps"] * SHAPE["batch_size"])}},
        "activations": {"lm": harvest | {"layers": job["layers"], "sites": {"resid": "transformer.h.*"}}},
        "saes": {"s": {"data": "lm/resid", "epochs": 1, "sweep": {"seed": job["seeds"]}, **SHAPE}},
    }
    return bench


def ours(job: Job) -> Job:
    bench = project(job)
    built = [key for key in bench.build("saes", on(job["device"], bench)) if key.startswith("saes/")]
    assert len(built) == len(job["layers"]) * len(job["seeds"])
    return {"tokens": bench.manifest(built[0])["details"]["training"]["rows"]}


def clear(store: Path) -> None:
    """Without litdata, the dataset must be there already, and stays."""
    if importlib.util.find_spec("litdata"):
        return shutil.rmtree(store, ignore_errors=True)
    for stage in ("shards", "memmaps", "saes", "evals", "features", "labels", "reports"):
        for folder in (store, store / ".versions", store / ".work"):
            shutil.rmtree(folder / stage, ignore_errors=True)


def timed_run(side: str, job: Job, steps: int, peers: str) -> tuple[int, float]:
    """Its tokens and seconds."""
    own = job | {"task": side, "steps": steps}
    program = (peers, "benchmarks.peer_jobs")
    if side == "ours":
        clear(project(own).store)
        program = sys.executable, "benchmarks.whole_job"
    start = time.perf_counter()
    return measuring.run_jobs(*program, [own])[0]["tokens"], time.perf_counter() - start


def compare(job: Job, cases: list[str], sides: list[str], peers: str, repeats: int = 1) -> None:
    """The sides take turns, and each length counts with its median time."""
    print("| Case | Trainer | Tokens/s | Each repeat | Start-up, s | Our speed-up |\n" + "|---" * 6 + "|")
    steps = STEPS[job["device"]]
    # A download or a compilation in the shorter run would raise the rate.
    timed_run(sides[0], job | SHAPE | CASES[cases[0]], steps[sides[0]][0], peers)
    for case in cases:
        own = job | SHAPE | CASES[case]
        rates = {}
        with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
            runs = [[[timed_run(side, own, n, peers) for n in steps[side]] for side in sides] for _ in range(repeats)]
        for side, found in zip(sides, np.array(runs).swapaxes(0, 1), strict=True):
            (few, short), (many, long) = np.median(found, 0)
            rate = rates[side] = (many - few) / (long - short)
            each = ", ".join(f"{tokens / seconds:,.0f}" for tokens, seconds in found[:, 1] - found[:, 0])
            ratio = f"{rates['ours'] / rate:.2f}×" if side != "ours" and "ours" in rates else ""
            print(f"| {case} | {side} | {rate:,.0f} | {each} | {short - few / rate:.0f} | {ratio} |", flush=True)


def compare_short(job: Job, peers: str) -> None:
    """The whole time of a job that is nearly all start-up."""
    own = job | SHAPE | CASES["layers"]
    with mock.patch.dict(os.environ, HF_HUB_OFFLINE="1"):
        (tokens, ours), (_, theirs) = (timed_run(side, own, _SHORT_STEPS, peers) for side in ("ours", "sparsify"))
    print(
        f"\nOn {tokens:,} tokens, six SAEs take {ours:.0f} s, against sparsify's {theirs:.0f} s: {ours / theirs:.2f}×"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python of the peers' environment")
    parser.add_argument("--text", type=Path, help="a folder of .txt files: 110,000 tokens, or 2.3M on a GPU")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="of GPT-2's family, with six layers or more")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=list(STEPS))
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--sides", nargs="+", default=list(STEPS["cpu"]), choices=list(STEPS["cpu"]))
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    if flags.jobs:
        return measuring.serve({"ours": ours})
    job = {"text": (flags.text or python_docs(flags.work)).absolute(), "work": flags.work.absolute()}
    print(measuring.hardware(flags.device), "\n")
    compare(job | {"model": flags.model, "device": flags.device}, flags.cases, flags.sides, flags.peers, flags.repeats)
    if "sparsify" in flags.sides:
        compare_short(job | {"model": flags.model, "device": flags.device}, flags.peers)


if __name__ == "__main__":
    main()
