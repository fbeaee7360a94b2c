"""Streamed training: its quality, overhead and scaling, and how well `plan` foresees it."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import Job, hardware, run_jobs, serve
from benchmarks.rows import python_docs
from sae_pipeline.engine.pipeline.plan import make_plan
from testbed import tiny
from testbed.workbench import Workbench

_MODEL = "distilbert/distilgpt2"
_COMMAND = Path(sys.executable).with_name("sae-pipeline")


def project(root: Path, data: Path, harvest: Job, sae: Job, **dataset: object) -> Workbench:
    bench = Workbench(root)
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": data, **dataset}},
        "activations": {"lm": {"dataset": "text", "model": _MODEL, "precision": "float32", "cache": False} | harvest},
        "saes": {"s": {"data": "lm/resid", "epochs": 1} | sae},
    }
    bench.write()
    return bench


def in_fresh_process(task: str, bench: Workbench, **job: object) -> Job:
    job = {"task": task, "device": "cpu", "root": bench.root, "settings": bench.settings, **job}
    return run_jobs(sys.executable, "benchmarks.streaming", [job])[0]


def _opened(job: Job) -> Workbench:
    bench = Workbench(Path(job["root"]))
    bench.settings = job["settings"]
    return bench


def build(job: Job) -> Job:
    start = time.perf_counter()
    _opened(job).build(job["until"])
    return {"seconds": time.perf_counter() - start}


def foresee(job: Job) -> Job:
    estimates = make_plan(_opened(job).pipeline()).estimates(measure=True).values()
    totals = {name: sum(getattr(each, name) or 0 for each in estimates) for name in ("size", "seconds")}
    return totals | {"memory": max(each.memory or 0 for each in estimates)}


def bare(job: Job) -> Job:
    """A plain loop over the model's blocks, and each SAE's set-up and steps on rows that are in memory.

    Imports and loading count, as they do for us.
    """
    start = time.perf_counter()
    import torch
    from transformers import AutoModel

    from sae_pipeline import open_activations, open_dataset
    from testbed import trainers

    store = _opened(job).store
    ids = torch.cat(list(open_dataset(store / "datasets/text")))
    model = AutoModel.from_pretrained(_MODEL)
    with torch.no_grad():
        for batch in ids[: len(ids) // 128 * 128].view(-1, 128).split(16):
            model(batch, use_cache=False)
    seconds = {"model": time.perf_counter() - start, "training": 0.0}
    for layer in range(6):
        rows = open_activations(store / f"memmaps/lm/resid_{layer}")[:].half()
        start = time.perf_counter()
        trainers.run(trainers.make_trainer(rows.float(), job["steps"], 4096, latents=12288, k=32), rows)
        seconds["training"] += time.perf_counter() - start
    return seconds


def quality(work: Path, text: Path) -> None:
    books = [path.read_text("utf-8", "ignore") for path in sorted(text.rglob("*.txt"))]
    share = 1_600_000 // len(books)
    passages = [book[at : at + 2000] for book in books for at in range(0, min(share, len(book)), 2000)]
    (work / "sorted.txt").write_text("".join(passages))
    random.Random(0).shuffle(passages)
    (work / "mixed.jsonl").write_text("\n".join(json.dumps({"text": passage}) for passage in passages))
    for name in ("mixed.jsonl", "sorted.txt"):
        fvu = []
        for cache in (True, False):
            harvest = {"cache": cache, "sites": {"resid": "transformer.h.0"}}
            bench = project(work / f"{name}-{cache}", work / name, harvest, {"latents": 3072})
            bench.build("saes")
            fvu.append(bench.manifest("saes/s")["details"]["metrics"]["fvu"])
        rows = bench.manifest("saes/s")["details"]["training"]["rows"]
        print(f"{name}, {rows:,} rows: FVU {fvu[1]:.4f} streamed, {fvu[0]:.4f} cached, ratio {fvu[1] / fvu[0]:.3f}")


def overhead(work: Path, text: Path) -> None:
    harvest = {"layers": "0-5", "sites": {"resid": "transformer.h.*"}, "sample_rows": 8192, "max_val_rows": 2048}
    bench = project(work, text, harvest, {"latents": 12288, "batch_size": 4096}, max_tokens=207_000)
    stored = in_fresh_process("build", bench, until="memmaps")["seconds"]
    ours = in_fresh_process("build", bench, until="saes")["seconds"]
    training = bench.manifest("saes/s__layer0")["details"]["training"]
    plain = in_fresh_process("bare", bench, steps=training["steps"])
    print(f"Six layers, {training['rows']:,} rows: {ours:.0f} s, after {stored:.0f} s for the holdout and the sample")
    print(f"Bare: model {plain['model']:.0f} s, training {plain['training']:.0f} s")
    print(f"Ratio: {ours / (plain['model'] + plain['training']):.2f}")


def scaling(work: Path, text: Path) -> None:
    model = tiny.save_gpt2(work / "model")
    prose = tiny.prose(0, 2_000_000)
    found = []
    with (work / "text.jsonl").open("w") as file:
        file.writelines(json.dumps({"text": f"{at} {prose[at * 61 :][:3000]}"}) + "\n" for at in range(25_000))
    for tokens in (1_500_000, 15_000_000):
        harvest = {"model": model, "sites": {"resid": "transformer.h.0"}}
        bench = project(work / str(tokens), work / "text.jsonl", harvest, {"k": 8}, max_tokens=tokens, context=64)
        run = in_fresh_process("build", bench, until="saes")
        found.append({"activations, MB": disk_use(bench.store / ".versions/memmaps") / 1e6})
        found[-1] |= {"peak memory, MB": run["peak"] / 1e6, "seconds": run["seconds"]}
    for name, small in found[0].items():
        print(f"1.5M to 15M tokens, {name}: {small:,.1f} to {found[1][name]:,.1f}, {found[1][name] / small:.2f}x")


def disk_use(folder: Path) -> int:
    return sum({each.stat().st_ino: each.stat().st_size for each in folder.rglob("*") if each.is_file()}.values())


def foresight(work: Path, text: Path) -> None:
    harvest = {"layers": "0-1", "sites": {"resid": "transformer.h.*"}}
    bench = project(work, text, harvest, {"eval_items": 16}, max_tokens=300_000)
    foreseen = in_fresh_process("foresee", bench)
    real = in_fresh_process("build", bench, until="reports")
    real |= {"size": disk_use(bench.store), "memory": real["peak"]}
    for name in ("size", "memory", "seconds"):
        print(f"{name}: planned {foreseen[name]:,.0f}, real {real[name]:,.0f}, {foreseen[name] / real[name] - 1:+.0%}")


def planning(work: Path, text: Path) -> None:
    """Of a model with Gemma 2 2B's shape, and no weights."""
    from transformers import Gemma2Config

    Gemma2Config(architectures=["Gemma2ForCausalLM"]).save_pretrained(work / "model")
    tiny.save_tokenizer(work / "model")
    sites = {"resid": "model.layers.*", "mlp": "model.layers.*.mlp", "attention": "model.layers.*.self_attn"}
    bench = project(work, text, {"model": "model", "layers": "0-25", "sites": sites, "precision": "bfloat16"}, {})
    sweep = {"sweep": {"k": [16, 32, 64, 128]}, "latents": 2304}
    bench.settings["saes"] = {site: {"data": f"lm/{site}", **sweep} for site in sites}
    bench.settings["datasets"]["text"]["max_tokens"] = 100_000
    bench.write()
    programs = {
        "Planning": "from sae_pipeline.config.loading import load_project; from sae_pipeline.stages import pipeline_of;"
        "from sae_pipeline.engine.pipeline.plan import make_plan; make_plan(pipeline_of(load_project('.')))",
        "Loading the definitions": "import sae_pipeline; sae_pipeline.defs.get_repository_def().get_all_jobs()",
    }
    commands = {name: [sys.executable, "-c", program] for name, program in programs.items()}
    for name, command in (commands | {"`sae-pipeline plan`, with the model's shapes": [_COMMAND, "plan"]}).items():
        start = time.perf_counter()
        subprocess.run(command, cwd=work, check=True, stdout=subprocess.DEVNULL)
        print(f"{name}, 312 SAEs: {time.perf_counter() - start:.1f} s")


def main() -> None:
    cases = {case.__name__: case for case in (planning, foresight, overhead, scaling, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("--text", type=Path, help="A folder of .txt files.")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    flags = parser.parse_args()
    if flags.jobs:
        return serve({"build": build, "foresee": foresee, "bare": bare})
    print(hardware("cpu"))
    for name in flags.cases:
        with tempfile.TemporaryDirectory() as work:
            cases[name](Path(work), (flags.text or python_docs(Path(work) / "docs")).absolute())


if __name__ == "__main__":
    main()
