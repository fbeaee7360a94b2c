"""Does ten times the data take at most 12 times the time and 1.5 times the private memory, at each stage?

    python -m benchmarks.scaling [--cases many_files one_file rows] [--scale 0.01]

Each stage runs in a fresh process, without Dagster. `wall` is that process's whole life, and `work` leaves out its
imports. Private memory is the peak of RssAnon plus RssShmem, sampled every 5 ms, so this needs Linux.

The tokenizer looks up 24-byte words and the model is one embedding table. Both cost the same per byte at any size,
so dearer ones would only hide the pipeline's own growth.
"""

import argparse
import importlib
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

MAX_TIME_RATIO = 12
MAX_MEMORY_RATIO = 1.5
VOCABULARY = 4096
WORD_BYTES = 24
LINE_WORDS = 8
WIDTH = 512
LINE_BYTES = WORD_BYTES * LINE_WORDS
MODEL = f"""from torch import nn


def make():
    return nn.Sequential(nn.Embedding({VOCABULARY + 1}, {WIDTH}))
"""
EARLY = ["files/text", "datasets/text"]
LATE = ["shards/table", "memmaps/table/rows", "saes/sae", "evals/sae", "reports/sae"]
IMPORTS = {
    "files": [],
    "datasets": ["sae_pipeline.datasets.build", "litdata", "transformers.models.auto.tokenization_auto"],
    "shards": ["sae_pipeline.activations.harvest.build", "webdataset"],
    "memmaps": ["sae_pipeline.activations.conversion"],
    "saes": ["sae_pipeline.dictionary.training.build"],
    "evals": ["sae_pipeline.analysis.evaluation.build"],
    "reports": ["sae_pipeline.web.build", "transformers.models.auto.tokenization_auto"],
}


class Case(NamedTuple):
    size: float
    """At 10x."""
    unit: str
    keys: list[str]


CASES = {
    "many_files": Case(100_000, "files", EARLY),
    "one_file": Case(1000, "MB of text", EARLY),
    "rows": Case(2000, "MB of rows", LATE),
}


class Cost(NamedTuple):
    wall: float
    work: float
    megabytes: float


def words() -> np.ndarray:
    """[VOCABULARY, WORD_BYTES]: letters, then a space."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (VOCABULARY, WORD_BYTES), np.uint8)
    letters[:, -1] = ord(" ")
    return letters


def text_blocks(lines: int, lines_per_block: int) -> Iterator[bytes]:
    random = np.random.default_rng(1)
    vocabulary = words()
    for start in range(0, lines, lines_per_block):
        block = vocabulary[random.integers(VOCABULARY, size=(min(lines_per_block, lines - start), LINE_WORDS))]
        block[:, -1, -1] = ord("\n")
        yield block.tobytes()


def write_tokenizer(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    names = ["<s>", *(word.tobytes().decode().strip() for word in words())]
    tokenizer = Tokenizer(models.WordLevel({name: number for number, name in enumerate(names)}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_project(root: Path, case: str, size: float) -> Path:
    (root / "text").mkdir()
    if case == "many_files":
        for number, text in enumerate(text_blocks(5 * round(size), 5)):
            path = root / "text" / f"{number // 1000:03d}" / f"{number:06d}.txt"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(text)
    else:
        line_bytes = LINE_BYTES if case == "one_file" else LINE_WORDS * WIDTH * 2  # a float16 row per word
        with (root / "text" / "all.txt").open("wb") as file:
            file.writelines(text_blocks(round(size * 1e6 / line_bytes), 50_000))
    write_tokenizer(root / "tokenizer")
    (root / "table.py").write_text(MODEL)
    project = {
        "datasets": {"text": {"kind": "text", "path": "text", "tokenizer": "tokenizer"}},
        "activations": {
            "table": {"dataset": "text", "model": "table:make", "precision": "float32", "sites": {"rows": "0"}}
        },
        "saes": {"sae": {"data": "table/rows", "latents": 128, "k": 4, "epochs": 1, "batch_size": 1024}},
    }
    (root / "sae.yaml").write_text(json.dumps(project))
    return root / "sae.yaml"


def build_here(file: str, *keys: str) -> None:
    """The child process. It prints the seconds that the work took."""
    from sae_pipeline.config.loading import load_project
    from sae_pipeline.engine.pipeline.runner import materialize
    from sae_pipeline.engine.runtime import Runtime
    from sae_pipeline.stages import pipeline_of

    for module in IMPORTS[keys[0].partition("/")[0]]:
        importlib.import_module(module)
    started = time.perf_counter()
    project = load_project(file)
    for key in keys:
        materialize(pipeline_of(project), key, Runtime())
    print(time.perf_counter() - started)


def measure(file: Path, *keys: str) -> Cost:
    command = [sys.executable, "-m", "benchmarks.scaling", "--child", str(file), *keys]
    started = time.perf_counter()
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            peak = max(peak, sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", status))))
            time.sleep(0.005)
        if child.returncode:
            raise SystemExit(f"Building {', '.join(keys)} failed.")
        return Cost(time.perf_counter() - started, float(child.communicate()[0].split()[-1]), peak * 1024 / 1e6)


def run_case(name: str, size: float, folder: Path | None, warm_up: bool) -> list[Cost]:
    with tempfile.TemporaryDirectory(prefix="sae-scaling-", dir=folder) as scratch:
        file = write_project(Path(scratch).resolve(), name, size)
        if name == "rows":
            measure(file, *EARLY, *(LATE if warm_up else []))
        if warm_up:
            return []
        return [measure(file, key) for key in CASES[name].keys]


def main(options: Any) -> int:
    print("| Stage | Data | Wall, s | Work, s | Private memory, MB | In bounds |\n|---|---|---|---|---|---|")
    missed = 0
    for name in options.cases:
        size, unit, keys = CASES[name]
        size *= options.scale
        if name == "rows":  # fills Numba's cache, since compiling would make the small run look dear
            run_case(name, 8, options.folder, warm_up=True)
        runs = [run_case(name, each, options.folder, warm_up=False) for each in (size / 10, size)]
        for key, small, large in zip(keys, *runs, strict=True):
            cells = [f"{a:.{n}f} → {b:.{n}f} ({b / a:.2f}×)" for a, b, n in zip(small, large, (1, 2, 0), strict=True)]
            met = large.wall <= MAX_TIME_RATIO * small.wall and large.megabytes <= MAX_MEMORY_RATIO * small.megabytes
            missed += not met
            row = [
                f"`{key.partition('/')[0]}/`",
                f"{size / 10:,.0f} → {size:,.0f} {unit}",
                *cells,
                "yes" if met else "NO",
            ]
            print(f"| {' | '.join(row)} |", flush=True)
    return int(missed > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--folder", type=Path, help="for the data, about 5 GB at full size; not a tmpfs")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sys.exit(build_here(*arguments.child) if arguments.child else main(arguments))
