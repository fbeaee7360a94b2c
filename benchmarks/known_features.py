"""How well each architecture finds the true features of synthetic rows, beside SAELens's at the best of three rates."""

import argparse
from functools import partial
from typing import NamedTuple

from benchmarks import measuring, scores, trainings
from benchmarks.measuring import Job

ARCHITECTURES = ("topk", "batchtopk", "matryoshka", "jumprelu", "relu", "gated")
_SHAPE = {"train_rows": 1 << 21, "batch_size": 512, "latents": 1024}
_RATES = (1e-3, 3e-3, 1e-2)


class Case(NamedTuple):
    generator: Job
    k: int
    """The true L0 of as many of the commonest features as there are latents."""


CASES = {
    "synthetic": Case({"seed": 42, "roots": 32, "branching": 4, "depth": 3, "exclusive": 1.0}, 12),
    "synthetic2": Case({"seed": 7, "roots": 96, "branching": 5, "depth": 2, "exclusive": 0.5}, 18),
}


def shape_of(name: str, flags: argparse.Namespace) -> Job:
    """It makes the rows if they are not there."""
    folder = (flags.work / name).absolute()
    if not (folder / "val.npy").exists():
        job = {"task": "generate", "rows": folder, "device": "cpu"} | _SHAPE | CASES[name].generator
        measuring.run_jobs(flags.peers, "benchmarks.synthetic", [job])
    return _SHAPE | {"rows": folder, "k": CASES[name].k}


def runs_of(side: str, name: str, architecture: str, flags: argparse.Namespace) -> list[Job]:
    shape = shape_of(name, flags)

    def run(**settings: float) -> Job:
        done = trainings.trained(side, name, shape, {"architecture": architecture, **settings}, flags)
        return trainings.scored(done, "scores", partial(scores.score, rows=shape["rows"]))

    tuned = {} if side == "ours" else {"lr": max(_RATES, key=lambda lr: run(lr=lr, seed=0)["f1"])}
    return [run(**tuned, seed=seed) for seed in range(flags.seeds)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    trainings.add_flags(parser)
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=list(CASES))
    parser.add_argument("--architectures", nargs="+", default=ARCHITECTURES, choices=ARCHITECTURES)
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    print(measuring.hardware(flags.device), "\n")
    print("| Case | SAE | Trainer | F1 | FVU | L0 | Unfired |\n" + "|---" * 7 + "|")
    for name in flags.cases:
        for architecture in flags.architectures:
            for side in flags.sides:
                runs = runs_of(side, name, architecture, flags)
                forms = {"f1": ".3f", "fvu": ".4f", "l0": ".1f", "unfired": ".1%"}
                cells = [trainings.spread(runs, key, form) for key, form in forms.items()]
                who = side + trainings.chosen_settings(runs[0])
                print("|", " | ".join([name, architecture, who, *cells]), "|", flush=True)
        supervised = scores.supervised_f1(shape_of(name, flags)["rows"], _SHAPE["latents"])
        print(f"| {name} | | supervised | {supervised:.3f} |")


if __name__ == "__main__":
    main()
