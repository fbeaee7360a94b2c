"""A harvest in parts, as Dagster runs it."""

import time
from contextlib import suppress

import dagster as dg
import psutil
import pytest
import torch

from sae_pipeline import build, load_definitions, open_activations
from sae_pipeline.activations.harvest import run
from sae_pipeline.engine.pipeline.runner import run_part
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline_tests.e2e.processes import BIN, PATIENCE, dagster_home, serving, wait_for
from testbed import tiny


@pytest.fixture
def computed(text_bench, monkeypatch):
    """The groups of units that go through the model."""
    tiny.write_texts(text_bench.root / "text", range(12, 40))
    text_bench.settings["segment_mb"] = 0.02
    text_bench.settings["activations"]["lm"] |= {"cluster": {"nodes": 3}, "batch_size": 1}
    groups = []
    compute = run._compute
    monkeypatch.setattr(run, "_compute", lambda *given: groups.append(tuple(given[3])) or compute(*given))
    return groups


def rows_of(bench):
    return open_activations(bench.store / "memmaps/lm/resid")[:]


@pytest.mark.parametrize("keep_shards", [True, False])
def test_each_part_is_an_op_and_the_rows_are_one_machines(text_bench, computed, keep_shards):
    harvest = text_bench.settings["activations"]["lm"]
    harvest["keep_shards"] = keep_shards
    definitions = load_definitions(text_bench.write().file)
    spec = next(each for each in definitions.resolve_all_asset_specs() if each.key == dg.AssetKey(["shards", "lm"]))
    assert (spec.group_name, spec.kinds) == ("3_shards", {"webdataset"})
    job = definitions.resolve_job_def("sae_pipeline")
    keys = [dg.AssetKey(key.split("/")) for key in ("files/text", "datasets/text", "shards/lm", "memmaps/lm/resid")]
    result = job.execute_in_process(asset_selection=keys)
    steps = [event.step_key for event in result.get_step_success_events()]
    assert sum("_part_" in step for step in steps) == 3
    assert {each.asset_key for each in result.get_asset_check_evaluations()} == set(keys)
    in_parts, groups = rows_of(text_bench), sorted(computed)
    assert len(groups) > 6

    for nodes in (3, 1):
        harvest["cluster"] = {"nodes": nodes}
        assert text_bench.build("memmaps") == []
        computed.clear()
        build(text_bench.file, "shards/lm+", force=True)
        assert sorted(computed) == groups
        assert torch.equal(rows_of(text_bench), in_parts)


def test_a_part_that_is_lost_costs_only_its_open_segment(text_bench, computed, monkeypatch):
    text_bench.build("datasets")
    compute = run._compute

    def lost_at_the_fifth(*given):
        if len(computed) == 4:
            raise SystemExit
        return compute(*given)

    with monkeypatch.context() as patch:
        patch.setattr(run, "_compute", lost_at_the_fifth)
        with pytest.raises(SystemExit):
            run_part(text_bench.pipeline(), ["shards/lm"], 1, Runtime())
    assert not (text_bench.store / "shards/lm").exists()
    before = set(computed)
    computed.clear()
    run_part(text_bench.pipeline(), ["shards/lm"], 1, Runtime())
    assert computed
    assert len(before - set(computed)) >= 1
    assert text_bench.build("shards") == ["shards/lm"]


def test_a_machine_that_comes_too_late_to_help_does_nothing(text_bench, computed):
    text_bench.build("shards", Runtime(force=True))
    computed.clear()
    run_part(text_bench.pipeline(), ["shards/lm"], 1, Runtime(), is_helping=True)
    assert not computed
    assert not (text_bench.store / ".work/shards/lm").exists()


@pytest.mark.slow
def test_dagsters_executor_tries_a_killed_part_again(text_bench, tmp_path):
    tiny.write_texts(text_bench.root / "text", range(12, 60))
    text_bench.settings["activations"]["lm"] |= {"cluster": {"nodes": 2}, "batch_size": 1}
    text_bench.build("datasets")
    command = [BIN / "dagster", "asset", "materialize", "--select", "shards/lm", "-m", "sae_pipeline"]

    def writer():
        with suppress(psutil.Error):
            family = dagster.children(recursive=True)
            return next((each for each in family if any("/open-" in file.path for file in each.open_files())), None)

    with serving(command, tmp_path / "log", cwd=text_bench.root, env=dagster_home(tmp_path / "home")) as dagster:
        wait_for(writer, lambda _: time.sleep(0.01)).kill()
        assert dagster.wait(PATIENCE) == 0
    assert "STEP_UP_FOR_RETRY" in (tmp_path / "log").read_text()
    assert text_bench.manifest("shards/lm")["work"]["computed"] == 0  # the parts left nothing to the last op
    assert text_bench.build("shards") == []
