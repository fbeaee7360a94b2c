"""A skip transcoder's FVU beside that of sparsify's own trainer, and what a crosscoder makes of planted features."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import normalize

from benchmarks import measuring, rows
from sae_pipeline import build, load_sae, open_features
from sae_pipeline.dictionary.least_squares import LeastSquares

TRAIN_ROWS = 1 << 19
RATES = {"signum": (2e-3, 8e-3, 3.2e-2), "adam": (5e-4, 4e-3, 1.6e-2)}
"""Of sparsify's optimizers. The first is its default."""
WIDTH = 128
SHARED = 896
OWN = 64
ACTIVE = 12


@torch.no_grad()
def _fvu(predicted: torch.Tensor, y: torch.Tensor) -> float:
    return float((predicted - y).square().sum() / (y - y.mean(0)).square().sum())


def transcoders(flags: argparse.Namespace) -> None:
    folder = rows.cached(
        flags.work / "gpt2-mlp", lambda: rows.gpt2_rows(flags.text, flags.model, flags.device, TRAIN_ROWS, "h.5.mlp")
    ).absolute()
    x, y = torch.from_numpy(np.load(folder / "val.npy")).float().chunk(2, 1)
    linear = LeastSquares()
    for part in np.array_split(np.load(folder / "train.npy", "r"), 64):
        linear.add(*torch.tensor(part).float().chunk(2, 1))
    print(f"The best linear map has an FVU of {_fvu(torch.nn.functional.linear(x, *linear.solve()), y):.4f}.\n")
    base = {"rows": folder, "device": flags.device, "train_rows": TRAIN_ROWS, "batch_size": 1024, "latents": 6144}
    base |= {"k": 32, "architecture": "topk", "family": "transcoder"}
    runs = {"Ours": (sys.executable, "benchmarks.ours", {"task": "train"})}
    for optimizer, rates in RATES.items():
        for lr in rates:
            job = {"task": "transcoder", "optimizer": optimizer, "lr": lr}
            runs[f"sparsify, {optimizer} at {lr:g}"] = flags.peers, "benchmarks.peers", job
    print("| Trainer | Held-out FVU | Unfired |\n|---|---|---|")
    for name, (python, module, job) in runs.items():
        out = folder / name.replace(", ", "-").replace(" ", "-")
        if name == "Ours" or not out.exists():
            measuring.run_jobs(python, module, [base | job | {"out": out}])
        coder = load_sae(out if name == "Ours" else out / "mlp")
        predicted = torch.cat([coder(part) for part in x.split(4096)])
        fired = sum(coder.encode(part).count_nonzero(0) for part in x.split(4096))
        print(f"| {name} | {_fvu(predicted, y):.4f} | {float((fired == 0).float().mean()):.1%} |", flush=True)


def planted_pair(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Rows [count, 2, width], directions [2, features, width], and each feature's one source, or -1.

    As after a fine-tune, shared features turn a little and change their strength. The commonest fires 30 times as
    often as the rarest, whoever has it.
    """
    random = torch.Generator().manual_seed(seed)
    features = SHARED + 2 * OWN
    owners = torch.tensor([-1, 0, 1]).repeat_interleave(torch.tensor([SHARED, OWN, OWN]))
    first, turn = normalize(torch.randn((2, features, WIDTH), generator=random), dim=2)
    strengths = (0.2 * torch.randn((features, 1), generator=random)).exp()
    directions = torch.stack([first, normalize(first + 0.25 * turn) * strengths])
    directions *= (owners != torch.tensor([[1], [0]]))[..., None]
    rates = 30 ** torch.rand(features, generator=random)
    parts = []
    for size in map(len, torch.arange(count).split(8192)):
        fires = torch.rand((size, features), generator=random) < rates * ACTIVE / rates.sum()
        codes = fires * (0.5 + torch.rand((size, features), generator=random))
        parts.append((codes @ directions).transpose(0, 1) + 0.02 * torch.randn((size, 2, WIDTH), generator=random))
    return torch.cat(parts) * torch.tensor([[1], [7]]) + 2, directions, owners


def crosscoders(flags: argparse.Namespace) -> None:
    print("| Seed | One source's features found as its own | Shared ones called so | Latents wrongly called so |")
    print("|---" * 4 + "|")
    for seed in flags.seeds:
        x, directions, owners = planted_pair(1 << 20, seed)
        with tempfile.TemporaryDirectory() as scratch:
            for source in (0, 1):
                np.save(Path(scratch, f"{source}.npy"), x[:, source].half())
            sets = "activations: {rows: {arrays: {s0: 0.npy, s1: 1.npy}}}"
            sae = f"saes: {{s: {{crosscode: [rows/s0, rows/s1], latents: {flags.latents}, k: {ACTIVE}}}}}"
            Path(scratch, "sae.yaml").write_text(f"{sets}\n{sae}\n")
            built = build(scratch, "*features/s", device=flags.device)
            decoder = load_sae(built["saes/s"]).W_dec.view(-1, 2, WIDTH)
            called = open_features(built["features/s"]).table["owner"]
        right = set()
        shared = set()
        wrong = 0
        for latent, source in ((at, int(owner[-1])) for at, owner in enumerate(called.to_pylist()) if owner):
            cosine, planted = (normalize(directions[source]) @ normalize(decoder[latent, source], dim=0)).max(0)
            wrong += int(owners[planted] != source)
            if owners[planted] == source and cosine > 0.9:
                right.add(int(planted))
            elif owners[planted] < 0:
                shared.add(int(planted))
        print(f"| {seed} | {len(right) / (2 * OWN):.1%} | {len(shared) / SHARED:.1%} | {wrong} |", flush=True)


def main() -> None:
    parts = {"transcoders": transcoders, "crosscoders": crosscoders}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of the peers' environment")
    parser.add_argument("--text", type=Path, help="a folder of .txt files with 600,000 tokens or more")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--latents", type=int, default=2048, help="of the crosscoder, for 1,024 planted features")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=list(parts))
    flags = parser.parse_args()
    if "transcoders" in flags.parts and not (flags.peers and flags.text):
        parser.error("the transcoders need --peers and --text")
    print(measuring.hardware(flags.device))
    for part in flags.parts:
        print()
        parts[part](flags)


if __name__ == "__main__":
    main()
