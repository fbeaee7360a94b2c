"""Dictionaries of a real model's rows, from our defaults and from a tuned SAELens, in a short and a long run.

Our defaults are chosen on `gpt2`, and reported on `smollm2`.
"""

import argparse
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import absorption, measuring, probes, rows, scores, trainings
from benchmarks.measuring import Job
from sae_pipeline import Sae, load_sae

MODELS = {"gpt2": ("openai-community/gpt2", "h.5"), "smollm2": ("HuggingFaceTB/SmolLM2-135M", "layers.9")}
LENGTHS = {"short": 1 << 18, "long": 10 << 18}
ARCHITECTURES = ("topk", "batchtopk", "matryoshka")
_DISTINCT_ROWS = 5 << 18
"""The long run sees each twice."""
_SPLICED_RUNS = 2
_RATES = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
_FIRST_RATE = 3e-3
_REVIVALS = ({}, {"aux": 1 / 32})
"""SAELens's AuxK has a weight of 1 unless this says otherwise, and a window of 64 steps."""
_FORMS = {"fvu": ".4f", "l0": ".1f", "ce_recovered": ".4f", "probe1": ".3f", "probe16": ".3f"}
_FORMS |= {"absorption": ".3f", "letter_f1": ".3f", "unfired": ".1%"}


class Subject:
    """One block of one model, with all that its dictionaries are trained and judged on."""

    def __init__(self, key: str, flags: argparse.Namespace) -> None:
        self.key = key
        self._name, self._block = MODELS[key]
        self._flags = flags
        self._files = sorted(flags.text.rglob("*.txt"))
        self.folder = (flags.work / key).absolute()
        rows.cached(self.folder, partial(rows.text_rows, self._files, *MODELS[key], flags.device, _DISTINCT_ROWS))

    def shape(self, length: str) -> Job:
        train, val = (np.load(self.folder / name, "r") for name in ("train.npy", "val.npy"))
        count = LENGTHS[length]
        folder = self.folder if count >= len(train) else rows.cached(self.folder / length, lambda: (train[:count], val))
        return {"rows": folder, "train_rows": count, "batch_size": 512, "latents": 4 * val.shape[1], "k": 32}

    def reconstruction(self, sae: Sae) -> Job:
        return scores.score(sae, self.folder)

    def meaning(self, sae: Sae) -> Job:
        found = {f"probe{size}": probes.mean_auc(sae, self._tasks, size) for size in probes.SIZES}
        return found | absorption.absorption(sae, self._words)

    def splice(self, sae: Sae) -> Job:
        clean, ablated = self._bounds
        spliced = self._cross_entropy(sae)
        return {"ce_gap": spliced - clean, "ce_recovered": (ablated - spliced) / (ablated - clean)}

    @cached_property
    def _tasks(self) -> dict[int, torch.Tensor]:
        return probes.task_rows(self._flags.probes, self._name, self._block, self.folder / "probes.npz")

    @cached_property
    def _words(self) -> absorption.Spelling:
        return absorption.spelling(self._name, self._block, self.folder / "letters.npz")

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModelForCausalLM

        return AutoModelForCausalLM.from_pretrained(self._name, dtype=torch.float32).to(self._flags.device)

    @cached_property
    def _windows(self) -> torch.Tensor:
        """Some from each of the held-out runs."""
        return rows.window_runs(self._files, self._name)[: rows.HELD_OUT_RUNS, :_SPLICED_RUNS].to(self._flags.device)

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        """The cross-entropy of the model itself, and with the mean row in place of each."""
        mean = torch.from_numpy(np.load(self.folder / "val.npy")).float().mean(0).to(self._flags.device)
        return self._cross_entropy(lambda x: x), self._cross_entropy(mean.expand_as)

    @torch.no_grad()
    def _cross_entropy(self, replace: Any) -> float:
        def edit(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
            return torch.cat([output[:, :1], replace(output[:, 1:])], 1)

        with self._model.base_model.get_submodule(self._block).register_forward_hook(edit):
            return float(np.mean([float(self._model(ids, labels=ids).loss) for ids in self._windows]))


def _run(side: str, subject: Subject, length: str, settings: Job, flags: argparse.Namespace) -> Job:
    done = trainings.trained(side, f"{subject.key}-{length}", subject.shape(length), settings, flags)
    return trainings.scored(done, "reconstruction", subject.reconstruction)


def _tuned_saelens(subject: Subject, length: str, architecture: str, flags: argparse.Namespace) -> Job:
    """In the short run, it gets the better revival, and a rate that is better than the next on either side.

    Long runs are costly. So only TopK's rate is lowered for as long as that helps, and the others' as many times.
    """

    def fvu(architecture: str, length: str, revival: Job, place: int) -> float:
        settings = {"architecture": architecture, "lr": _RATES[place], **revival, "seed": 0}
        return _run("saelens", subject, length, settings, flags)["fvu"]

    def descended(error_at: Callable[[int], float], place: int, direction: int) -> int:
        while place + direction in range(len(_RATES)) and error_at(place + direction) < error_at(place):
            place += direction
        return place

    def best_short(architecture: str) -> tuple[Job, int]:
        first = _RATES.index(_FIRST_RATE)
        revival = min(_REVIVALS, key=lambda each: fvu(architecture, "short", each, first))
        error_at = partial(fvu, architecture, "short", revival)
        lower = descended(error_at, first, -1)
        return revival, lower if lower != first else descended(error_at, first, 1)

    revival, place = best_short(architecture)
    if length == "long":
        topk_revival, topk_place = best_short("topk")
        place -= topk_place - descended(partial(fvu, "topk", "long", topk_revival), topk_place, -1)
    return {"lr": _RATES[max(place, 0)], **revival}


def _line(side: str, subject: Subject, length: str, architecture: str, flags: argparse.Namespace) -> str:
    tuned = _tuned_saelens(subject, length, architecture, flags) if side == "saelens" else {}
    runs = [_run(side, subject, length, {"architecture": architecture, **tuned, "seed": n}, flags) for n in (0, 1)]
    runs = [trainings.scored(run, "meaning", subject.meaning) for run in runs]
    runs = [trainings.scored(run, "splice", subject.splice) for run in runs]
    cells = [trainings.spread(runs, key, form) for key, form in _FORMS.items()]
    reproduced = scores.reproduced(*(load_sae(run["out"]) for run in runs))
    who = side + trainings.chosen_settings(runs[0])
    return " | ".join([subject.key, length, architecture, who, *cells, f"{reproduced:.1%}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    trainings.add_flags(parser)
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files with 1.4M tokens or more")
    parser.add_argument("--probes", type=Path, required=True, help="from `pip download --no-deps sae-probes==0.4.2`")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=list(MODELS))
    parser.add_argument("--lengths", nargs="+", default=list(LENGTHS), choices=list(LENGTHS))
    parser.add_argument("--architectures", nargs="+", default=ARCHITECTURES)
    flags = parser.parse_args()
    print(measuring.hardware(flags.device), "\n")
    columns = ["model", "run", "SAE", "trainer", *_FORMS, "reproduced"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for key in flags.models:
        subject = Subject(key, flags)
        for length in flags.lengths:
            for architecture in flags.architectures:
                for side in flags.sides:
                    print("|", _line(side, subject, length, architecture, flags), "|", flush=True)


if __name__ == "__main__":
    main()
