"""Dictionaries from our defaults beside SAELens's best, on the same rows, each row seen once."""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks import measuring, rows
from benchmarks.measuring import Job

LEARNING_RATES = [3e-4, 1e-3, 3e-3, 1e-2]
CASES = {
    "topk": ("gpt2", {}),
    "batchtopk": ("gpt2", {"architecture": "batchtopk"}),
    "jumprelu": ("gpt2", {"architecture": "jumprelu"}),
    "dino": ("dino", {"latents": 3072}),
    "planted": ("planted", {"latents": 1024, "k": 8}),
}


def _peer_jobs(job: Job, rates: list[float]) -> list[Job]:
    if job["architecture"] != "jumprelu":
        return [job | {"lr": lr} for lr in rates]
    # Its default threshold and bandwidth are for longer runs and another scale, and end at an L0 of hundreds.
    options = {"jumprelu_init_threshold": 0.3, "jumprelu_bandwidth": 1.0}
    return [job | {"lr": lr, "options": options | {"l0_coefficient": each}} for lr in rates for each in (0.5, 1, 2)]


def _front(results: list[Job]) -> list[Job]:
    """Those that no other beats in both L0 and FVU."""
    return [a for a in results if a["l0"] > 2 and not any(b["l0"] <= a["l0"] and b["fvu"] < a["fvu"] for b in results)]


def _show(case: str, who: str, result: Job) -> None:
    recovery = f"{result['recovery']:.4f}" if "recovery" in result else ""
    figures = (
        f"{result['fvu']:.4f} | {result['l0']:.1f} | {result['unfired']:.1%} | {recovery} | {result['seconds']:.1f}"
    )
    print(f"| {case} | {who} | {figures} |", flush=True)


def compare(case: str, job: Job, flags: argparse.Namespace) -> None:
    theirs = measuring.run_jobs(flags.peers, "benchmarks.peers", _peer_jobs(job, flags.rates))
    for result in theirs:
        penalty = f", coefficient {result['options']['l0_coefficient']}" if "options" in result else ""
        _show(case, f"SAELens, lr {result['lr']:g}{penalty}", result)
    jobs = [job]
    if case == "jumprelu":  # its L0 cannot be set, so ours follows each of its best runs
        jobs = [job | {"k": k} for k in sorted({job["k"], *(int(0.95 * each["l0"]) for each in _front(theirs))})]
    if case == "topk":  # how soon it gets as good
        jobs += [job | {"train_rows": job["train_rows"] * part // 16} for part in (11, 12, 13)]
    if case == "batchtopk":  # a threshold lets more through on held-out rows than the batch-wide cut does
        jobs += [job | {"k": job["k"] - 2}]
    ours = measuring.run_jobs(sys.executable, "benchmarks.ours", [jobs[0] | {"train_rows": 8192}, *jobs])[1:]
    for result in ours:
        _show(case, f"ours, k {result['k']}, {result['train_rows']:,} rows", result)
    best = min(theirs, key=lambda result: result["fvu"])
    if case == "topk" and (times := [result["seconds"] for result in ours if result["fvu"] <= best["fvu"]]):
        print(f"| {case} | ours passes SAELens's best FVU {best['seconds'] / min(times):.1f}× sooner | | | | | |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files with 560,000 tokens or more")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--vision-model", default="facebook/dinov2-small")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--rates", type=float, nargs="+", default=LEARNING_RATES, help="SAELens's learning rates")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--shrink", type=int, default=1, help="divides rows, batch and latents, for a slow machine")
    flags = parser.parse_args()
    train_rows = rows.TRAIN_ROWS // flags.shrink
    makers = {
        "gpt2": lambda: rows.gpt2_rows(flags.text, flags.model, flags.device, train_rows),
        "dino": lambda: rows.dino_rows(flags.vision_model, flags.device, train_rows),
        "planted": lambda: rows.planted_rows(train_rows),
    }
    print(measuring.hardware(flags.device), "\n")
    print("| Case | Trainer | Held-out FVU | L0 | Never fired | Mean best cosine | Seconds |\n" + "|---" * 7 + "|")
    for case in flags.cases:
        data, settings = CASES[case]
        folder = rows.cached(flags.work / f"{data}-{train_rows}", makers[data]).absolute()
        job = {"task": "quality", "rows": folder, "device": flags.device, "train_rows": train_rows}
        job |= {"architecture": "topk", "latents": 6144, "k": 32, "batch_size": 1024} | settings
        job["batch_size"] //= flags.shrink
        job["latents"] //= 1 if data == "planted" else flags.shrink
        if data == "planted":
            job["planted"] = folder / "directions.npy"
            np.save(job["planted"], rows.planted_directions())
        compare(case, job, flags)


if __name__ == "__main__":
    main()
