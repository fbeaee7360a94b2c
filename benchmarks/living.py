"""`on_new_data: continue` beside retraining, on GPT-2 rows, with the settings that `sae-pipeline train` writes.

Stores stay in `--work`, so a second run trains only what is missing. Delete `living/` there after a change.
"""

import argparse
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from benchmarks import measuring, rows, scores
from sae_pipeline import load_sae
from sae_pipeline.analysis.features.lineage import read_latents
from sae_pipeline.config.loading import parse_project
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.artifact import Artifact
from sae_pipeline.stages import pipeline_of

MODEL = "openai-community/gpt2"
FIRST_ROWS = 425_984
UPDATES = 20
CASES = ("once", "twenty", "code")


def trained(folder: Path, parts: list[np.ndarray], flags: argparse.Namespace, start: Path | None = None) -> Artifact:
    """It continues from the project in `start`, if that is given."""
    if start and not folder.exists():
        shutil.copytree(start, folder, symlinks=True)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "rows.npy", np.concatenate(parts))
    sae = {"data": "rows/x", "architecture": flags.architecture, "on_new_data": "continue"}
    settings = {"activations": {"rows": {"arrays": {"x": "rows.npy"}, "val_fraction": 0}}, "saes": {"s": sae}}
    pipeline = pipeline_of(parse_project(settings, folder.absolute() / "sae.yaml"))
    runtime = Runtime(lease=lambda count: nullcontext([flags.device]))
    return [materialize(pipeline, key, runtime) for key in ("files/rows", "memmaps/rows/x", "saes/s")][-1].artifact


def show(case: str, first: Artifact, continued: Artifact, retrained: Artifact, held_out: dict[str, Path]) -> None:
    old, new, fresh = (load_sae(each.folder) for each in (first, continued, retrained))
    before = read_latents(first)
    after = read_latents(continued)
    is_kept = (torch.cosine_similarity(old.W_dec, new.W_dec) > 0.9).numpy()
    is_kept &= before["id"].to_numpy() == after["id"].to_numpy()
    steps = [each.details["training"]["steps"] for each in (continued, retrained)]
    cells = [case, f"{is_kept[before['density'].to_numpy() > 0].mean():.1%}", f"{steps[0]} / {steps[1]}"]
    for name, folder in held_out.items():
        unchanged, ours, theirs = (scores.score(sae, folder)["fvu"] for sae in (old, new, fresh))
        cells.append(f"{name}: {ours:.4f} / {theirs:.4f} ({ours / theirs - 1:+.1%}), from {unchanged:.4f}")
    print("|", " | ".join(cells), "|", continued.details["changes"]["reborn"], "reborn", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="a folder of .txt files with 600,000 tokens or more")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--device", default=measuring.default_device(), choices=["cpu", "cuda"])
    parser.add_argument("--cases", nargs="+", default=CASES, choices=CASES)
    parser.add_argument("--architecture", default="matryoshka")
    flags = parser.parse_args()
    print(
        measuring.hardware(flags.device), "\n\n| Case | Kept | Steps | FVU, continued / retrained |\n|---|---|---|---|"
    )
    books = rows.cached(flags.work / "gpt2", lambda: rows.gpt2_rows(flags.text, MODEL, flags.device, 1 << 19))
    novels = np.load(books / "train.npy", "r")
    work = flags.work / "living" / flags.architecture
    grown = [[novels[: round(FIRST_ROWS * 1.01**count)]] for count in range(UPDATES + 1)]
    first = trained(work / "first", grown[0], flags)
    for case, count in (("once", 1), ("twenty", UPDATES)):
        if case in flags.cases:
            if not (work / case).exists():
                for parts in grown[1:count]:
                    trained(work / case, parts, flags, work / "first")
            continued = trained(work / case, grown[count], flags, work / "first")
            show(case, first, continued, trained(work / f"{case}-retrained", grown[count], flags), {"novels": books})
    if "code" in flags.cases:
        files = [path for path in rows.with_source_code(flags.text) if path.suffix == ".py"][::4]
        code = rows.cached(
            flags.work / "code", lambda: rows.text_rows(files, MODEL, "h.5", flags.device, FIRST_ROWS // 5)
        )
        parts = [*grown[0], np.load(code / "train.npy", "r")]
        continued = trained(work / "code", parts, flags, work / "first")
        retrained = trained(work / "code-retrained", parts, flags)
        show("code", first, continued, retrained, {"novels": books, "code": code})


if __name__ == "__main__":
    main()
