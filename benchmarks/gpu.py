"""Checks and times the whole GPU path. It needs no Dagster and no network, and no litdata after `--prepare`.

The model has distilgpt2's shape and random weights. A part that fails is reported, and the others go on.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
import transformers

from benchmarks import measuring, whole_job
from sae_pipeline import load_sae, open_activations, open_dataset
from sae_pipeline.config.architectures import ARCHITECTURES
from sae_pipeline.dictionary.training.build import SaeBuild
from sae_pipeline.dictionary.training.step import Trainer
from testbed import tiny
from testbed.workbench import Workbench

_SIZES = {"cuda": (768, 400_000), "cpu": (32, 40_000)}
"""The model's width and the checks' tokens. On a CPU, the checks only show that they themselves work."""
_CHECKOUT = Path(__file__).parents[1]


class Checks:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags = flags
        self._device = flags.device
        self._work = flags.work.absolute()
        (self._width, tokens) = _SIZES[flags.device]
        self._model = self._work / "model"
        self._text = self._work / "text"
        self._bench = Workbench(self._work / "checks")
        self._sae = {"epochs": 1, "k": self._width // 32 + 8}
        self._sae |= {"batch_size": min(4 * self._width, 1024), "eval_items": 8, "eval_rows": 4096}
        self._job = {"text": self._text, "work": self._work, "model": str(self._model), "device": flags.device}
        sites = {"resid": "transformer.h.1", "mlp_in": {"module": "transformer.h.1.mlp", "signal": "input"}}
        harvest = {"dataset": "text", "model": self._model, "sites": sites | {"mlp_out": "transformer.h.1.mlp"}}
        text = {"kind": "text", "path": self._text, "tokenizer": self._model, "max_tokens": tokens}
        sets = {"lm": harvest, "streamed": harvest | {"cache": False, "sites": {"resid": sites["resid"]}}}
        mlps = {"mlp_in": {"module": "transformer.h.*.mlp", "signal": "input"}, "mlp_out": "transformer.h.*.mlp"}
        sets["layers"] = harvest | {"cache": False, "layers": [0, 1], "sites": mlps}
        self._bench.settings = {"datasets": {"text": text}, "activations": sets}

    def _write_inputs(self) -> int:
        self._text.mkdir(exist_ok=True)
        for number in range(40 if self._device == "cuda" else 1):
            path = self._text / f"{number}.txt"
            if not path.exists():
                path.write_text(tiny.prose(number, 250_000))
        return len(tiny.save_tokenizer(self._model))

    def prepare(self) -> None:
        """The datasets, which are all that needs litdata."""
        self._write_inputs()
        self._bench.build("datasets")
        for steps in whole_job.STEPS["cuda"]["ours"] if self._device == "cuda" else ():
            whole_job.project(self._job | whole_job.CASES["layers"] | {"steps": steps}).build("datasets")

    def start(self) -> None:
        torch.manual_seed(0)
        shape = {"n_embd": self._width, "n_layer": 6, "n_head": max(self._width // 64, 1)}
        config = transformers.GPT2Config(vocab_size=self._write_inputs(), **shape, bos_token_id=0, eos_token_id=0)
        transformers.GPT2LMHeadModel(config).save_pretrained(self._model)
        whole_job.clear(self._bench.store)

    def _build(self, until: str, **saes: measuring.Job) -> None:
        self._bench.settings["saes"] = {name: self._sae | own for name, own in saes.items()}
        self._bench.build(until, whole_job.on(self._device, self._bench))

    def _metrics(self, name: str) -> measuring.Job:
        return json.loads((self._bench.store / "evals" / name / "metrics.json").read_text())

    def tests(self) -> None:
        """Collecting the other files would import Dagster."""
        files = [path for path in sorted(_CHECKOUT.glob("sae_pipeline_tests/*/*.py")) if "mark.gpu" in path.read_text()]
        subprocess.run([sys.executable, "-m", "pytest", "-q", "-m", "gpu", *files], cwd=_CHECKOUT, check=True)

    @torch.no_grad()
    def harvest(self) -> None:
        """Against a plain forward pass in float32 on the CPU."""
        self._build("memmaps")
        rows = open_activations(self._bench.store / "memmaps/lm/resid")
        windows = open_dataset(self._bench.store / "datasets/text")
        model = transformers.GPT2Model.from_pretrained(self._model)
        worst = 0.0
        for number in range(0, len(rows), len(rows) // 16):
            origin = rows.origin(number)
            plain = model(windows[origin.item][None], output_hidden_states=True).hidden_states[2][0, origin.position]
            worst = max(worst, float((rows[number] - plain).norm() / plain.norm()))
        print(f"{len(rows):,} rows in {self._bench.manifest('shards/lm')['seconds']:.1f} s, off by {worst:.2%} at most")
        assert worst < 0.03

    def dictionaries(self) -> None:
        """Each must be far better than the mean, and near its k."""
        kinds = {name: {"data": "lm/resid", "architecture": name} for name in ARCHITECTURES}
        kinds["transcoder"] = {"data": "lm/mlp_in", "target": "lm/mlp_out", "skip": True}
        kinds["crosscoder"] = {"crosscode": ["lm/resid", "lm/mlp_out"]}
        self._build("evals", **kinds)
        found = {name: self._metrics(name) for name in kinds}
        for name, metrics in found.items():
            print(f"{name}: FVU {metrics['fvu']:.3f} at L0 {metrics['l0']:.1f}")
        assert all(each["fvu"] < 0.8 and 0.7 < each["l0"] / self._sae["k"] < 1.3 for each in found.values())

    def streaming(self) -> None:
        """Against stored rows, and on to the report."""
        self._build("reports", topk={"data": "lm/resid", "architecture": "topk"}, streamed={"data": "streamed/resid"})
        stored, streamed = (self._metrics(name)["fvu"] for name in ("topk", "streamed"))
        print(f"FVU {streamed:.4f} streamed, {stored:.4f} stored")
        assert streamed < 1.1 * stored

    def resume(self) -> None:
        step = Trainer.step

        def interrupted(trainer: Trainer, batches: Iterator[torch.Tensor]) -> None:
            if trainer.steps_done == trainer.recipe.steps // 2:
                raise KeyboardInterrupt
            step(trainer, batches)

        for name in ("lm", "streamed"):
            sae = {"data": f"{name}/resid", "seed": 1}  # or an earlier part's SAE would be taken over
            whole = f"{name}_whole"
            resumed = f"{name}_resumed"
            self._build("saes", **{whole: sae})
            with suppress(KeyboardInterrupt), mock.patch.object(Trainer, "step", interrupted):
                self._build("saes", **{whole: sae, resumed: sae})
            self._build("saes", **{whole: sae, resumed: sae})  # without `whole`, it would count as renamed
            assert self._bench.manifest(f"saes/{resumed}")["details"]["training"]["resumed_from_step"]
            weights = (load_sae(self._bench.store / "saes" / each).state_dict() for each in (whole, resumed))
            torch.testing.assert_close(*weights, rtol=0, atol=0)

    def devices(self) -> None:
        """On up to four GPUs with NCCL, against one: shared batches, split dictionaries, and resuming on one."""
        count = min(torch.cuda.device_count(), 4) // 2 * 2 if self._device == "cuda" else 2
        if not count:
            return print("Not run, since it needs two GPUs")
        split = {"devices": count, "split": "latents"}
        layers = {"data": "layers/mlp_in", "target": "layers/mlp_out", "cross_layer": True}
        kinds = {
            "batches": ({"data": "lm/resid", "architecture": "batchtopk"}, {"devices": count}),
            "topk": ({"data": "lm/resid", "architecture": "topk"}, split),
            "matryoshka": ({"data": "lm/resid", "architecture": "matryoshka"}, split),
            "crosscoder": ({"crosscode": ["lm/resid", "lm/mlp_out"]}, split),
            "streamed": ({"data": "streamed/resid"}, split),
            "cross_layer": (layers, split),
        }
        saes = {f"{name}_alone": own | {"seed": 2} for name, (own, _) in kinds.items()}
        saes |= {f"{name}_shared": own | {"seed": 2} | shared for name, (own, shared) in kinds.items()}
        self._build("saes", **saes)
        for name in kinds:
            alone, shared = (self._quick_fvu(f"{name}_{each}") for each in ("alone", "shared"))
            print(f"{name}: FVU {shared:.4f} on {count} devices, and {alone:.4f} on one")
            assert abs(shared / alone - 1) < 0.03

        moved = saes["topk_shared"] | {"seed": 3, "checkpoint_every": 16}
        with suppress(KeyboardInterrupt), mock.patch.object(SaeBuild, "fill_draft", side_effect=KeyboardInterrupt):
            self._build("saes", **saes, moved=moved)
        shutil.rmtree(next(self._bench.store.glob(".work/saes/moved/run-*/final")))
        self._build("saes", **saes, moved=moved | {"devices": 1})
        assert self._bench.manifest("saes/moved")["details"]["training"]["resumed_from_step"]
        assert abs(self._quick_fvu("moved") / self._quick_fvu("topk_alone") - 1) < 0.1

    def _quick_fvu(self, name: str) -> float:
        return self._bench.manifest(f"saes/{name}")["details"]["metrics"]["fvu"]

    def steps(self) -> None:
        options = ["--peers", self._flags.peers, "--model", self._model, "--text", self._text, "--work", self._work]
        subprocess.run([sys.executable, "-m", "benchmarks.speed", *options], cwd=_CHECKOUT, check=True)

    def job(self) -> None:
        with _utilization() as samples:
            whole_job.compare(self._job, ["layers"], ["ours"], self._flags.peers)
        busy = [each for each in samples if each]
        print(f"While in use, the device was busy {sum(busy) / len(busy):.0f}% of the time")
        whole_job.compare(self._job, ["layers"], ["sparsify", "SAELens"], self._flags.peers)


@contextmanager
def _utilization() -> Iterator[list[int]]:
    """The first GPU's, in percent, five times a second."""
    samples: list[int] = []
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=200"]
    with subprocess.Popen(query, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield samples
        finally:
            process.terminate()
            samples += map(int, process.communicate()[0].split())


def main() -> None:
    checks = ["harvest", "dictionaries", "streaming", "resume", "devices"]
    on_a_gpu = ["tests", "steps", "job"]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python of the peers' environment")
    parser.add_argument("--work", type=Path, default=Path("bench-work/gpu"))
    parser.add_argument("--device", default="cuda", choices=list(_SIZES))
    parser.add_argument("--prepare", action="store_true", help="only build the datasets, on any machine")
    parser.add_argument("--parts", nargs="+", choices=checks + on_a_gpu)
    parser.add_argument("--minutes", type=float, default=8, help="after which no further part is started")
    flags = parser.parse_args()
    run = Checks(flags)
    deadline = time.monotonic() + 60 * flags.minutes
    failed = []
    if flags.prepare:
        return run.prepare()
    if flags.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU. `--device cpu` runs the checks on a tiny model.")
    print(measuring.hardware(flags.device))
    run.start()
    for part in flags.parts or checks + on_a_gpu * (flags.device == "cuda"):
        print(f"\n## {part}", flush=True)
        start = time.monotonic()
        try:
            if start > deadline:
                raise TimeoutError(f"No time was left. Run it with `--parts {part}`.")
            getattr(run, part)()
        except (Exception, SystemExit):
            traceback.print_exc()
            failed.append(part)
        print(f"{'FAILED' if part in failed else 'Passed'}, after {time.monotonic() - start:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
