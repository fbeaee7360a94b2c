"""Dictionaries from our defaults beside SAELens's at the best of three rates, on the same rows, each seen once.

Rows and checkpoints stay in `--work`, so a second run trains only what is missing. Delete `ours/` there after a change.
"""

import argparse
import json
import statistics
import sys
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path

import numpy as np

from benchmarks import measuring, probes, rows, scores
from benchmarks.measuring import Job
from sae_pipeline import load_sae
from sae_pipeline.config.saes import Training
from sae_pipeline.dictionary.training.recipe import Recipe

SHARED = ("topk", "batchtopk", "matryoshka", "jumprelu", "relu", "gated")
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GENERATORS = {
    "synthetic": {"seed": 42, "roots": 32, "branching": 4, "depth": 3, "exclusive": 1.0},
    "synthetic2": {"seed": 7, "roots": 96, "branching": 5, "depth": 2, "exclusive": 0.5},
}


@dataclass
class Case:
    data: str
    train_rows: int
    batch_size: int
    latents: int
    k: int
    """For synthetic rows, the true L0 of as many of the commonest features as there are latents."""
    rates: tuple[float, ...]
    """SAELens's."""
    revivals: tuple[Job, ...] = ({}, {"aux": 1 / 32}, {"dead_window": 1000})
    """Its AuxK has a weight of 1 and a window of 64 steps, unless these say otherwise. 1,000 is its default."""
    theirs: tuple[str, ...] = ("topk",)
    ours: tuple[str, ...] = ("topk",)
    seeds: int = 3
    factors: tuple[float, ...] = ()
    """Multiples of our default rate that are also tried."""


CASES = {
    "synthetic": Case("synthetic", 1 << 21, 512, 1024, 12, (1e-3, 3e-3, 1e-2), ({},), SHARED, SHARED),
    "synthetic2": Case("synthetic2", 1 << 21, 512, 1024, 18, (), (), (), ("matryoshka",)),
    "gpt2": Case("gpt2", 1 << 19, 1024, 6144, 32, (1e-3, 3e-3, 1e-2), ours=("topk", "matryoshka")),
    "minilm": Case("minilm", 1 << 19, 1024, 3072, 32, (1e-3, 3e-3, 1e-2)),
    "long": Case("minilm", 10 << 19, 1024, 1024, 32, (3e-4, 1e-3, 3e-3), ({"aux": 1 / 32},), seeds=1, factors=(0.5, 2)),
}


def make_rows(data: str, flags: argparse.Namespace) -> Path:
    folder = (flags.work / data).absolute()
    count = max(case.train_rows for case in CASES.values() if case.data == data)
    if data in GENERATORS:
        if not (folder / "val.npy").exists():
            job = {"task": "generate", "rows": folder, "device": "cpu", "train_rows": count} | GENERATORS[data]
            measuring.run_jobs(flags.peers, "benchmarks.synthetic", [job])
        return folder
    if data == "gpt2":
        return rows.cached(folder, lambda: rows.gpt2_rows(flags.text, "openai-community/gpt2", flags.device, count))
    files = rows.with_source_code(flags.text)
    return rows.cached(folder, lambda: rows.text_rows(files, MINILM, "encoder.layer.1", flags.device, count))


def trained(side: str, name: str, settings: Job, flags: argparse.Namespace) -> Job:
    """The job, with its checkpoint's folder and scores."""
    case = CASES[name]
    label = "-".join([name, *(f"{key}={value}" for key, value in settings.items())])
    out = (flags.work / side / label).absolute()
    saved = out / "scores.json"
    if not saved.exists():
        job = {"task": "train", "rows": make_rows(case.data, flags), "out": out, "device": flags.device} | settings
        job |= {key: getattr(case, key) for key in ("train_rows", "batch_size", "latents", "k")}
        if side == "ours":
            python = sys.executable
            module = "benchmarks.ours"
        else:
            python = flags.peers
            module = "benchmarks.peers"
        (result,) = measuring.run_jobs(python, module, [job])
        saved.write_text(json.dumps(result | scores.score(load_sae(out, flags.device), job["rows"])))
    return json.loads(saved.read_text())


def saelens_runs(name: str, architecture: str, flags: argparse.Namespace) -> list[Job]:
    """On the first seed, it picks a revival at the middle rate, and then the rate."""
    case = CASES[name]

    def run(lr: float, revival: Job, seed: int = 0) -> Job:
        return trained("saelens", name, {"architecture": architecture, "lr": lr, **revival, "seed": seed}, flags)

    def merit(result: Job) -> float:
        return result.get("f1", -result["fvu"])

    revival = max(case.revivals, key=lambda each: merit(run(case.rates[1], each)))
    lr = max(case.rates, key=lambda each: merit(run(each, revival)))
    return [run(lr, revival, seed) for seed in range(case.seeds)]


def show(name: str, who: str, runs: list[Job], flags: argparse.Namespace) -> None:
    def spread(key: str, form: str) -> str:
        values = [run[key] for run in runs if key in run]
        deviation = f" ± {statistics.stdev(values):{form}}" if len(values) > 1 else ""
        if not values:
            return ""
        return f"{statistics.mean(values):{form}}{deviation}"

    saes = [load_sae(run["out"]) for run in runs]
    if name == "gpt2" and flags.probes:
        tasks = probes.task_rows(flags.probes, flags.work / "probes.npz")
        for run, sae in zip(runs, saes, strict=True):
            run |= {f"probe{size}": probes.mean_auc(sae, tasks, size) for size in probes.SIZES}
    pairs = [scores.reproduced(*pair) for pair in permutations(saes, 2)]
    cells = [spread("f1", ".3f"), spread("fvu", ".4f"), spread("l0", ".1f"), spread("unfired", ".1%")]
    cells += [f"{statistics.mean(pairs):.1%}" if pairs else "", spread("probe1", ".3f"), spread("probe16", ".3f")]
    cells += [spread("seconds", ".0f")]
    print("|", " | ".join([name, runs[0]["architecture"], who, *cells]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files with 1.4M tokens or more")
    parser.add_argument("--probes", type=Path, help="the wheel from `pip download --no-deps sae-probes==0.4.2`")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--sides", nargs="+", default=["saelens", "ours"], choices=["saelens", "ours"])
    parser.add_argument("--architectures", nargs="+", help="only these")
    flags = parser.parse_args()
    print(measuring.hardware(flags.device), "\n")
    print(
        "| Case | SAE | Trainer | F1 | FVU | L0 | Unfired | Reproduced | 1-probe | 16-probe | Seconds |\n"
        + "|---" * 11
        + "|"
    )
    for name in flags.cases:
        case = CASES[name]
        for architecture in flags.architectures or dict.fromkeys(case.theirs + case.ours):
            if "saelens" in flags.sides and architecture in case.theirs:
                runs = saelens_runs(name, architecture, flags)
                show(
                    name,
                    "SAELens"
                    + "".join(f", {key} {runs[0][key]:g}" for key in ("lr", "aux", "dead_window") if key in runs[0]),
                    runs,
                    flags,
                )
            if "ours" in flags.sides and architecture in case.ours:
                settings = [{"architecture": architecture, "seed": seed} for seed in range(case.seeds)]
                show(name, "ours", [trained("ours", name, each, flags) for each in settings], flags)
                for factor in case.factors:
                    width = np.load(flags.work / case.data / "val.npy", "r").shape[1]
                    lr = (
                        factor
                        * Recipe.of(Training(architecture=architecture), width, case.train_rows, case.batch_size).lr
                    )
                    run = trained("ours", name, settings[0] | {"lr": float(f"{lr:.3g}")}, flags)
                    show(name, f"ours at {factor:g}× the rate", [run], flags)
        if name in GENERATORS:
            print(f"| {name} | | supervised | {scores.supervised_f1(make_rows(name, flags), case.latents):.3f} |")


if __name__ == "__main__":
    main()
