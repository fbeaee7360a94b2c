"""How soon our pipeline reaches the held-out FVU that sparsify ends with. Both times are of a whole, fresh process.

sparsify trains one TopK SAE on windows of our own dataset, at the best of three rates. We take the shortest of a few
run lengths that is as good on the same held-out rows.
"""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import torch

from benchmarks import measuring, whole_job
from sae_pipeline import load_sae, open_activations, open_dataset

_LAYER = 2
_RATES = (1e-3, 4e-3, 1.6e-2)


@torch.no_grad()
def _fvu(checkpoint: Path, rows: torch.Tensor) -> float:
    return float((load_sae(checkpoint)(rows) - rows).square().sum() / (rows - rows.mean(0)).square().sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python of the peers' environment")
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files")
    parser.add_argument("--steps", type=int, default=32, help="sparsify's, of 4,096 tokens each")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    flags = parser.parse_args()
    work = flags.work.absolute() / "time-to-quality"
    job = {"text": flags.text.absolute(), "work": work, "model": "distilbert/distilgpt2", "device": flags.device}
    job |= whole_job.SHAPE | {"layers": [_LAYER], "seeds": [0]}
    shutil.rmtree(work, ignore_errors=True)

    source = whole_job.project(job | {"work": work / "source", "steps": flags.steps + 4})
    source.build("memmaps", whole_job.on(flags.device, source))
    held_out = open_activations(source.store / f"memmaps/lm/resid_{_LAYER}", "val")[:].float()
    windows = np.stack([each for each in open_dataset(source.store / "datasets/text") if len(each) == 128])
    np.save(work / "windows.npy", np.random.default_rng(0).permutation(windows).astype(np.int64))
    os.environ["HF_HUB_OFFLINE"] = "1"

    print(measuring.hardware(flags.device), "\n")
    print("| Trainer | Tokens | Seconds | Held-out FVU |\n" + "|---" * 4 + "|")
    theirs = []
    for lr in _RATES:
        own = job | {"lr": lr, "windows": work / "windows.npy", "out": work / f"sparsify-{lr}"}
        tokens, seconds = whole_job.timed_run("sparsify", own, flags.steps, flags.peers)
        theirs.append((_fvu(own["out"] / f"h.{_LAYER}", held_out), seconds))
        print(f"| sparsify at {lr:g} | {tokens:,} | {seconds:.0f} | {theirs[-1][0]:.3f} |", flush=True)
    wanted, their_seconds = min(theirs)
    for eighths in (2, 3, 4, 6, 8):
        steps = flags.steps * eighths // 8
        tokens, seconds = whole_job.timed_run("ours", job, steps, flags.peers)
        (checkpoint,) = (whole_job.project(job | {"steps": steps}).store / "saes").iterdir()
        fvu = _fvu(checkpoint, held_out)
        print(f"| ours | {tokens:,} | {seconds:.0f} | {fvu:.3f} |", flush=True)
        if fvu <= wanted:
            return print(f"\nWe are there {their_seconds / seconds:.1f}× sooner.")
    print("\nWe are not there after as many tokens.")


if __name__ == "__main__":
    main()
