"""Reading corpora: what a cap costs, memory against a file's size, the tokenizing rate, and the limits."""

import argparse
import io
import json
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow
from PIL import Image
from pyarrow import parquet

from benchmarks.measuring import Job, hardware, run_jobs, serve
from benchmarks.rows import python_docs
from sae_pipeline.errors import DataError
from testbed.workbench import Workbench

_TOKENIZER = "openai-community/gpt2"
_DOCUMENT = 3000
"""Characters, as on the web."""


def documents(text: Path) -> Iterator[str]:
    """Endless, and all different."""
    whole = "".join(path.read_text("utf-8", "ignore") for path in sorted(text.rglob("*.txt")))
    for number in count():
        start = number * _DOCUMENT % (len(whole) - _DOCUMENT)
        yield f"{number} {whole[start : start + _DOCUMENT]}"


def write_text(path: Path, source: Iterator[str], size: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    texts = islice(source, int(size / _DOCUMENT))
    if path.suffix == ".parquet":
        return parquet.write_table(pyarrow.table({"text": list(texts)}), path)  # one row group, which is the hard case
    with pyarrow.output_stream(path, buffer_size=1 << 20) as file:
        for text in texts:
            file.write(json.dumps({"text": text}).encode() + b"\n")


def write_pictures(path: Path, size: float) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    with tarfile.open(path, "w") as tar:
        for number in range(int(size / 50_000)):
            Image.fromarray(random.integers(0, 256, (128, 128, 3), np.uint8)).save(stream := io.BytesIO(), "bmp")
            (info := tarfile.TarInfo(f"{number}.bmp")).size = stream.tell()
            tar.addfile(info, io.BytesIO(stream.getvalue()))


def build(job: Job) -> Job:
    """The seconds of each step, after a first build that loads the libraries."""
    with tempfile.TemporaryDirectory(dir=Path(job["dataset"]["path"]).parent) as root:
        bench = Workbench(Path(root))
        found = {}
        (bench.root / "warm.txt").write_text("Warm.")
        bench.settings = {
            "datasets": {"warm": {"kind": "text", "path": "warm.txt", "tokenizer": _TOKENIZER, "val_fraction": 0}}
        }
        bench.build()
        bench.settings = {"datasets": {"d": job["dataset"]}}
        for stage in ("files", "datasets"):
            start = time.perf_counter()
            try:
                found["tokens"] = bench.materialize(f"{stage}/d").artifact.details.get("tokens")
            except DataError as error:
                found["error"] = str(error).rpartition("/")[2]
            found[stage] = time.perf_counter() - start
    return found


def tokenize(job: Job) -> Job:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER)
    texts = [json.loads(line)["text"] for line in Path(job["path"]).read_bytes().splitlines()]
    start = time.perf_counter()
    options = {"return_attention_mask": False, "verbose": False}
    batches = (tokenizer(texts[at : at + 1000], **options)["input_ids"] for at in range(0, len(texts), 1000))
    return {"rate": sum(len(ids) for batch in batches for ids in batch) / (time.perf_counter() - start)}


def run(task: str, **job: object) -> Job:
    return run_jobs(sys.executable, "benchmarks.corpora", [{"task": task, "device": "cpu", **job}])[0]


def text_build(path: Path, **more: object) -> Job:
    return run("build", dataset={"kind": "text", "path": path, "tokenizer": _TOKENIZER, **more})


def caps(work: Path, text: Path) -> None:
    source = documents(text)
    seconds = []
    for size, files in ((1e8, 10), (1e10, 100)):
        for number in range(files):
            write_text(work / f"{files}/{number}.jsonl", source, size / files)
        found = text_build(work / str(files), max_tokens=1_000_000)
        seconds.append(found["datasets"])
        print(f"A million tokens of {size / 1e6:,.0f} MB: {found['datasets']:.2f} s; hashing {found['files']:.1f} s")
    print(f"Ratio: {seconds[1] / seconds[0]:.2f}")


def memory(work: Path, text: Path) -> None:
    for name in ("a.jsonl.zst", "a.parquet", "a.tar"):
        peaks = []
        for size in (3e7, 3e8):
            path = work / f"{size:.0f}" / name
            if name == "a.tar":
                write_pictures(path, size)
                peaks.append(run("build", dataset={"kind": "images", "path": path, "resolutions": [64]})["peak"])
            else:
                write_text(path, documents(text), size)
                peaks.append(text_build(path)["peak"])
        print(
            f"{name} at 30 and 300 MB: {peaks[0] / 1e6:,.0f} and {peaks[1] / 1e6:,.0f} MB, {peaks[1] / peaks[0]:.2f}x"
        )


def rate(work: Path, text: Path) -> None:
    path = work / "rate.jsonl"
    write_text(path, documents(text), 1e8)
    found = text_build(path)
    own = run("tokenize", path=path)["rate"]
    ours = found["tokens"] * 127 / 128 / found["datasets"]  # without each window's BOS
    print(f"Tokenizing 100 MB: {ours:,.0f} tokens/s, the tokenizer alone {own:,.0f}, ratio {ours / own:.2f}")


def limits(work: Path, text: Path) -> None:
    (work / "bomb.jsonl.zst").write_bytes(pyarrow.compress(b"a" * 10**8, "zstd", asbytes=True) * 1000)
    (work / "long.jsonl").write_text(json.dumps({"text": "a" * 10**8}))
    for name in ("bomb.jsonl.zst", "long.jsonl"):
        found = text_build(work / name)
        print(f"Refused in {found['datasets']:.1f} s: {found['error']}")


def main() -> None:
    cases = {case.__name__: case for case in (caps, memory, rate, limits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--text", type=Path, help="A folder of .txt files.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    flags = parser.parse_args()
    if flags.jobs:
        return serve({"build": build, "tokenize": tokenize})
    print(hardware("cpu"))
    for name in flags.cases:
        with tempfile.TemporaryDirectory() as work:
            cases[name](Path(work), flags.text or python_docs(Path(work)))


if __name__ == "__main__":
    main()
