import json

import dagster as dg
import pytest

from sae_pipeline import build, load_definitions
from sae_pipeline.errors import ConfigError
from sae_pipeline_tests.orchestration.projects import rebuilt, versions, with_arrays, with_pixels
from testbed.workbench import Workbench


def specs(bench):
    bench.write()
    return {spec.key.to_user_string(): spec for spec in load_definitions(bench.file).resolve_all_asset_specs()}


def ops(bench):
    bench.write()
    assets = load_definitions(bench.file).assets
    return {asset.key.to_user_string(): next(iter(asset.node_def.iterate_op_defs())) for asset in assets}


def test_the_graph_has_one_described_asset_per_named_thing(bench):
    bench.settings = {
        "datasets": {"books": {"kind": "text", "path": "books", "tokenizer": "no/such"}},
        "activations": {
            "lm": {"dataset": "books", "model": "no/such", "sites": {"a": "h.0", "b": "h.1"}},
            "tars": {"shards": ["run"], "sites": {"mid": "block"}},
            "clip": {"arrays": {"image": "rows.npy"}},
        },
        "saes": {"mix": {"data": {"lm/a": 96, "clip/image": 32}}},
    }
    found = specs(bench)
    assert {key: {dep.asset_key.to_user_string() for dep in spec.deps} for key, spec in found.items()} == {
        "files/books": set(),
        "datasets/books": {"files/books"},
        "shards/lm": {"datasets/books"},
        "memmaps/lm/a": {"shards/lm"},
        "memmaps/lm/b": {"shards/lm"},
        "files/tars": set(),
        "shards/tars": {"files/tars"},
        "memmaps/tars/mid": {"shards/tars"},
        "files/clip": set(),
        "memmaps/clip/image": {"files/clip"},
        "saes/mix": {"memmaps/lm/a", "memmaps/clip/image"},
        "evals/mix": {"saes/mix", "datasets/books", "memmaps/lm/a", "memmaps/clip/image"},
        "features/mix": {"saes/mix"},
        "labels/mix": {"features/mix"},
        "reports/mix": {"evals/mix", "labels/mix"},
    }
    assert all(spec.description and spec.group_name != "default" and not spec.partitions_def for spec in found.values())
    dg.Definitions.validate_loadable(load_definitions(bench.file))
    assert not bench.store.exists()


def test_an_sae_is_a_graph_whose_op_uses_the_gpu_resource(bench):
    assets = {asset.key.to_user_string(): asset for asset in load_definitions(with_pixels(bench).file).assets}
    assert isinstance(assets["saes/s"].node_def, dg.GraphDefinition)
    users = {key for key, op in ops(bench).items() if "sae_gpu" in op.required_resource_keys}
    assert users == {"shards/px", "saes/s", "evals/s", "features/s", "labels/s", "reports/s"}


def test_steps_with_a_device_carry_a_queue_kubernetes_limits_and_the_pool(bench):
    with_pixels(bench, devices=2).settings["compute"] = {"gpu_pool": "gpus", "gpu_resource": "amd.com/gpu"}
    found = ops(bench)
    for key, count in {"saes/s": "2", "shards/px": "1"}.items():
        limits = json.loads(found[key].tags["dagster-k8s/config"])["container_config"]["resources"]["limits"]
        assert (limits, found[key].pool) == ({"amd.com/gpu": count}, "gpus")
        assert found[key].tags["dagster-celery/queue"] == "gpu"
    assert (found["datasets/images"].tags, found["datasets/images"].pool) == ({}, None)


def test_only_a_setting_that_changes_the_result_changes_a_code_version(bench):
    before = {key: spec.code_version for key, spec in specs(with_pixels(bench)).items()}
    bench.settings["saes"]["s"] |= {"checkpoint_every": 7, "auto_retrain": False}
    assert {key: spec.code_version for key, spec in specs(bench).items()} == before
    bench.settings["saes"]["s"]["k"] = 5
    changed = {key for key, spec in specs(bench).items() if spec.code_version != before[key]}
    assert changed == {"saes/s", "evals/s", "features/s", "labels/s", "reports/s"}


def test_a_harvest_that_keeps_no_shards_is_one_step_with_an_asset_each(text_bench):
    text_bench.settings["activations"]["lm"] |= {"keep_shards": False, "sites": {"resid": "h.1", "early": "h.0"}}
    definitions = load_definitions(text_bench.write().file)
    keys = {dg.AssetKey(key.split("/")) for key in ("shards/lm", "memmaps/lm/resid", "memmaps/lm/early")}
    assert keys in [asset.keys for asset in definitions.assets]
    assert set(build(text_bench.file, "*memmaps/lm/early")) >= {"shards/lm", "memmaps/lm/early"}
    before = versions(text_bench)
    assert "memmaps/lm/resid" in before

    job = definitions.resolve_job_def("sae_pipeline")
    forced = {"resources": {"sae_options": {"config": {"force": True}}}}
    result = job.execute_in_process(forced, asset_selection=[dg.AssetKey(["memmaps", "lm", "early"])])
    assert [event.asset_key.path for event in result.get_asset_materialization_events()] == [["memmaps", "lm", "early"]]
    assert {check.asset_key.path[-1] for check in result.get_asset_check_evaluations()} == {"early"}
    assert rebuilt(text_bench, before) == {"memmaps/lm/early"}
    assert text_bench.manifest("memmaps/lm/early")["work"]["reused"] == 0


def test_the_schedule_follows_the_project_file(bench):
    with_arrays(bench).settings["schedule"] = {"cron": "30 3 * * 1", "timezone": "Asia/Tokyo"}
    (schedule,) = load_definitions(bench.write().file).schedules
    assert (schedule.cron_schedule, schedule.execution_timezone) == ("30 3 * * 1", "Asia/Tokyo")
    bench.settings["schedule"]["cron"] = "nightly"
    with pytest.raises(ConfigError, match=r"sae\.yaml: schedule\.cron is not a cron expression"):
        load_definitions(bench.write().file)


def test_two_projects_merge_into_another_teams_definitions(tmp_path):
    first, second = (with_arrays(Workbench(tmp_path / name)) for name in ("first", "second"))

    @dg.asset(deps=[["one", "saes", "s"]])
    def theirs():
        assert (first.store / "saes/s/cfg.json").exists()

    merged = dg.Definitions.merge(
        dg.Definitions(assets=[theirs], jobs=[dg.define_asset_job("all")], resources={"io_manager": dg.mem_io_manager}),
        load_definitions(first.file, "one"),
        load_definitions(second.file, ["team", "two"]),
    )
    dg.Definitions.validate_loadable(merged)
    keys = dg.AssetSelection.assets(theirs).upstream().resolve(merged.resolve_asset_graph())
    assert merged.resolve_job_def("all").execute_in_process(asset_selection=list(keys)).success
    assert set(versions(first)) == {"files/a", "memmaps/a/x", "saes/s"}
    assert not second.store.exists()
    with pytest.raises(ConfigError, match="key_prefix"):
        load_definitions(first.file, "my-team")


def test_definitions_that_outlive_an_edit_build_what_the_file_now_says(bench):
    job = load_definitions(with_arrays(bench, max_fvu=0).file).resolve_job_def("sae_pipeline")
    bench.settings["saes"]["s"] |= {"k": 3, "max_fvu": None}
    bench.write()
    assert job.execute_in_process().success
    assert bench.manifest("saes/s")["config"]["k"] == 3
    del bench.settings["saes"]
    bench.write()
    with pytest.raises(dg.Failure, match="saes/s is no longer in"):
        job.execute_in_process()
