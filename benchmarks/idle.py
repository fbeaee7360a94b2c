"""What it costs to find that there is nothing to do.

1. A sensor tick over many unchanged files. The target is under 5 s for 100,000.
2. `dagster asset materialize` on an unchanged project, against as many empty assets with the same dependencies and
   executor settings. The target is 1.3 times.

    python -m benchmarks.idle
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import dagster as dg

from sae_pipeline import load_definitions
from sae_pipeline.orchestration.assembly import local_executor_config
from sae_pipeline.stages import pipeline_of
from testbed import tiny
from testbed.workbench import Workbench

_EMPTY = """
import dagster as dg

def empty(key, parents):
    return dg.asset(key=key.split("/"), deps=[each.split("/") for each in parents])(lambda: None)

defs = dg.Definitions(
    assets=[empty(key, parents) for key, parents in {graph}.items()],
    executor=dg.multiprocess_executor.configured({config}, name="multiprocess"),
)
"""


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def sensor_ticks(root: Path, files: int, repeats: int) -> list[float]:
    bench = Workbench(root)
    for number in range(files):
        path = root / "text" / f"{number // 1000:03d}" / f"{number:06d}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"This is file {number}.\n")
    tiny.save_tokenizer(root / "tokenizer")
    bench.settings = {"datasets": {"text": {"kind": "text", "path": "text", "tokenizer": "tokenizer"}}}
    bench.build()
    definitions = load_definitions(bench.file)
    sensor = definitions.resolve_sensor_def("sae_pipeline_sensor")

    def tick() -> None:
        said = sensor.evaluate_tick(dg.build_sensor_context(instance=instance, definitions=definitions)).skip_message
        if said != "Everything is up to date.":
            raise RuntimeError(f"The sensor did not skip: {said}")

    with dg.DagsterInstance.ephemeral() as instance:
        return [seconds(tick) for _ in range(repeats)]


def unchanged_runs(root: Path, repeats: int) -> tuple[int, dict[str, list[float]]]:
    bench = Workbench(root)
    model = tiny.save_gpt2(root / "model")
    tiny.write_texts(root / "text", range(12))
    sites = {"early": "transformer.h.0", "late": "transformer.h.1"}
    bench.settings = {
        "datasets": {"text": {"kind": "text", "path": "text", "tokenizer": model, "context": 32}},
        "activations": {"lm": {"dataset": "text", "model": model, "sites": sites}},
        "saes": {site: {"data": f"lm/{site}", "latents": 64, "k": 4, "rows": 8192} for site in sites},
    }
    bench.build()
    project = bench.write()
    graph = {key: node.parents for key, node in pipeline_of(project).graph.items()}
    (root / "empty_assets.py").write_text(_EMPTY.format(graph=graph, config=local_executor_config(project, "dagster")))
    (root / "home").mkdir()
    (root / "home" / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    environment = os.environ | {"DAGSTER_HOME": str(root / "home"), "SAE_PROJECT": str(bench.file)}

    def materialize(module: str) -> None:
        command = [sys.executable, "-m", "dagster", "asset", "materialize", "--select", "*", "-m", module]
        subprocess.run(command, cwd=root, env=environment, check=True, capture_output=True)

    materialize("empty_assets")  # creates Dagster's databases
    times: dict[str, list[float]] = {"sae_pipeline": [], "empty_assets": []}
    for _ in range(repeats):
        for module, own in times.items():
            own.append(seconds(lambda module=module: materialize(module)))
    return len(graph), times


def summary(times: list[float]) -> str:
    return f"{statistics.median(times):.2f} s (median of {len(times)}, {min(times):.2f} to {max(times):.2f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder:
        ticks = sensor_ticks(Path(folder, "many"), arguments.files, arguments.repeats)
        print(f"A sensor tick over {arguments.files:,} unchanged files: {summary(ticks)}", flush=True)
        assets, times = unchanged_runs(Path(folder, "chain"), arguments.repeats)
    ours, empty = times.values()
    print(f"Materializing {assets} unchanged assets: {summary(ours)}")
    print(f"Materializing {assets} empty assets: {summary(empty)}")
    print(f"Ratio: {statistics.median(ours) / statistics.median(empty):.2f}")


if __name__ == "__main__":
    main()
