import re
import signal
import sys

import pytest

from sae_pipeline_tests.e2e.processes import (
    BIN,
    MATERIALIZE,
    dagster_home,
    has_ended,
    run,
    serving,
    wait_for,
)
from sae_pipeline_tests.orchestration.projects import stamps, versions, with_arrays

LOAD = """
import sys

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise SystemExit(f"{event}{arguments}")

sys.addaudithook(refuse)
import inspect, sae_pipeline

assets = dict(inspect.getmembers(sae_pipeline))["defs"].resolve_all_asset_specs()
print(len(assets), sorted({"torch", "litdata", "numba", "transformers"} & set(sys.modules)))
"""


def test_loading_the_definitions_imports_no_torch_and_touches_no_network(bench):
    output = run([sys.executable, "-c", LOAD], bench.root)
    assert output.splitlines() == [
        "There is no ./sae.yaml and no $SAE_PROJECT, so this is the demo, in ./sae-demo/.",
        "18 []",
    ]
    assert list(bench.root.iterdir()) == []


CONVERT = """
import sys
from sae_pipeline.config.loading import load_project
from sae_pipeline.engine.pipeline.runner import materialize
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.stages import pipeline_of

materialize(pipeline_of(load_project("sae.yaml")), sys.argv[1], Runtime())
print("torch" in sys.modules)
"""


def test_converting_shards_imports_no_torch(text_bench):
    text_bench.build("shards")
    key = next(key for key in text_bench.pipeline().graph if key.startswith("memmaps/"))
    assert run([sys.executable, "-c", CONVERT, key], text_bench.root).splitlines()[-1] == "False"
    assert text_bench.manifest(key)["work"]["computed"] > 0


@pytest.mark.slow
def test_an_unchanged_rerun_imports_no_torch_and_rewrites_nothing(text_bench, tmp_path):
    text_bench.build()
    before = stamps(text_bench.root)
    environment = dagster_home(tmp_path / "home") | {
        "PYTHONPROFILEIMPORTTIME": "1",
        "SAE_PROJECT": str(text_bench.file),
    }
    output = run(MATERIALIZE, tmp_path, environment)
    imported = set(re.findall(r"^import time:.*\| +(\S+)$", output, re.MULTILINE))
    assert "sae_pipeline.engine.pipeline.runner" in imported
    assert imported.isdisjoint({"torch", "litdata", "transformers", "numba"})
    assert len(re.findall(r" - (\S+) is up to date", output)) == 9
    assert "BetaWarning" not in output
    assert stamps(text_bench.root) == before


@pytest.mark.slow
def test_a_missed_threshold_fails_the_command(bench, tmp_path):
    with_arrays(bench, max_fvu=0.001).build("saes")
    output = run(MATERIALIZE, bench.root, dagster_home(tmp_path / "home"), succeeds=False)
    assert re.search(r"saes\.s: fvu is 0\.\d+, and `max_fvu` is 0\.001", output)
    assert "BetaWarning" not in output
    assert "reports/s" not in versions(bench)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "how"), [(MATERIALIZE, signal.SIGKILL), ([BIN / "sae-pipeline", "build"], signal.SIGINT)]
)
def test_a_stopped_command_leaves_no_process_and_the_last_checkpoint(bench, tmp_path, command, how):
    with_arrays(bench).build("saes")
    before = versions(bench)
    bench.settings["saes"]["s"]["rows"] = 10**11
    bench.write()
    log = tmp_path / "log"
    with serving(command, log, cwd=bench.root, env=dagster_home(tmp_path / "home")) as process:
        wait_for(lambda: "Training: " in log.read_text())
        family = process.children(recursive=True)
        process.send_signal(how)
        try:
            assert process.wait(120) != 0
            wait_for(lambda: all(map(has_ended, family)))
        finally:
            for survivor in (member for member in family if not has_ended(member)):
                survivor.kill()
    assert re.search(r"Training: 0% of [\d.]+[kMG]? rows", log.read_text())
    assert "Traceback" not in log.read_text()
    assert bool(list(bench.store.glob(".work/saes/s/*/checkpoints/step-*"))) == (how == signal.SIGINT)
    assert versions(bench) == before


@pytest.mark.slow
def test_the_saes_of_a_streamed_set_are_one_step_with_an_asset_each(text_bench, tmp_path):
    harvest = text_bench.settings["activations"]["lm"]
    harvest |= {"cache": False, "layers": "0-1", "sites": {"resid": "transformer.h.*"}}
    text_bench.write()
    log = run(MATERIALIZE, text_bench.root, dagster_home(tmp_path / "home"))
    assert "Pass 1 of 1: 2 SAEs" in log
    assert len(re.findall(r"STEP_START - Started execution of step .train_saes_on_lm", log)) == 1
    assert all(f"Materialized value saes s__layer{layer}" in log for layer in (0, 1))
    assert (text_bench.store / "reports/s/index.html").exists()


WITH_A_BUG = """
from sae_pipeline.cli import main
from sae_pipeline.stages.sources.arrays import ImportedArray

ImportedArray.import_file = lambda *arguments: 1 / 0
main()
"""


@pytest.mark.slow
def test_a_bug_in_a_step_ends_the_command_with_its_traceback(bench):
    with_arrays(bench).write()
    output = run([sys.executable, "-c", WITH_A_BUG, "build"], bench.root, succeeds=False)
    assert "ZeroDivisionError: division by zero" in output
