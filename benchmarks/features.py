"""On a built project: its embedded labels' scores beside the same labels shuffled, and the time for large dictionaries.

The large SAEs are added to a copy of the project in `--work`. They train only briefly, since only their size matters.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import measuring
from sae_pipeline import load_sae
from sae_pipeline.analysis.features import schemas, tables
from sae_pipeline.analysis.labels.cues import CueLabeller
from sae_pipeline.analysis.labels.samples import Evidence, Label
from sae_pipeline.config.loading import load_project, parse_project
from sae_pipeline.config.yaml_reader import read_yaml
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.engine.store.store import Store
from sae_pipeline.stages import pipeline_of

SIZES = (16_384, 131_072)


def label_scores(store: Store, name: str) -> str:
    rows = tables.read(store.require(f"labels/{name}").checked(schemas.LABELS)).to_pylist()
    scored = [row for row in rows if row["by"] == "embedded" and row["score"] is not None]
    evidence = Evidence(store.require(f"features/{name}"))
    shuffled = []
    labeller = CueLabeller(evidence.texts)
    for row, label in zip(scored, np.random.default_rng(0).permutation([row["label"] for row in scored]), strict=True):
        trials = evidence.of(row["feature"]).unseen
        shuffled.append(Label.judged(label, labeller.fits(label, trials), trials))
    return (
        f"{len(scored):,} of {len(rows):,} scored. AUROC {np.mean([row['score'] for row in scored]):.3f}, and "
        f"{np.mean([row['reliable'] for row in scored]):.1%} reliable. Shuffled: "
        f"{np.mean([each.score for each in shuffled]):.3f} and {np.mean([each.reliable for each in shuffled]):.1%}."
    )


def build_times(file: Path, data: str, rows: int) -> None:
    brief = {"data": data, "rows": 16_384, "batch_size": 1024, "eval_rows": 1024, "eval_items": 0}
    saes = {f"n{size}": brief | {"latents": size, "report_rows": rows, "rare_rows": 0} for size in SIZES}
    pipeline = pipeline_of(parse_project(read_yaml(file) | {"saes": saes}, file))
    for name in saes:
        directions = load_sae(materialize(pipeline, f"saes/{name}", Runtime()).artifact.folder).W_dec
        materialize(pipeline, f"evals/{name}", Runtime())
        seconds = {}
        for stage in ("features", "labels", "reports"):
            start = time.process_time()
            report = materialize(pipeline, f"{stage}/{name}", Runtime(force=True)).artifact
            seconds[stage] = time.process_time() - start
        start = time.process_time()
        torch.mm(directions[:1024], directions.T)
        seconds["neighbours' product alone"] = (time.process_time() - start) * len(directions) / 1024
        times = ", ".join(f"{what} {each:.0f}" for what, each in seconds.items())
        print(f"{len(directions):,} latents, CPU seconds: {times}. The report is {report.folder}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path, help="a folder that `sae-pipeline train` built on text")
    parser.add_argument("--work", type=Path, default=Path("bench-work"))
    parser.add_argument("--rows", type=int, default=32_768, help="the large SAEs' `report_rows`, or 0 to skip them")
    flags = parser.parse_args()
    project = load_project(flags.project)
    name, config = next(iter(project.saes.items()))
    print(measuring.hardware("cpu"), label_scores(Store(project.store_path), name), sep="\n", flush=True)
    if flags.rows:
        copy = (flags.work / "large").absolute()
        if not copy.exists():
            shutil.copytree(project.root, copy, symlinks=True)
        build_times(copy / project.file.name, config.sources[0], flags.rows)


if __name__ == "__main__":
    main()
