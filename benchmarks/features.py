"""The time that features, labels and reports take for large dictionaries.

The large SAEs are added to a copy of the project in `--work`. They train only briefly, since only their size matters.
"""

import argparse
import shutil
import time
from pathlib import Path

import torch

from benchmarks import measuring
from sae_pipeline import load_sae
from sae_pipeline.config.loading import load_project, parse_project
from sae_pipeline.config.yaml_reader import read_yaml
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.stages import pipeline_of

SIZES = (16_384, 131_072)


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
    parser.add_argument("--rows", type=int, default=32_768, help="the large SAEs' `report_rows`")
    flags = parser.parse_args()
    project = load_project(flags.project)
    config = next(iter(project.saes.values()))
    print(measuring.hardware("cpu"), flush=True)
    copy = (flags.work / "large").absolute()
    if not copy.exists():
        shutil.copytree(project.root, copy, symlinks=True)
    build_times(copy / project.file.name, config.sources[0], flags.rows)


if __name__ == "__main__":
    main()
