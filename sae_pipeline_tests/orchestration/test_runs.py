import dagster as dg
import pytest

from sae_pipeline import build, load_definitions
from sae_pipeline.errors import ConfigError, StoreError, TrainingError
from sae_pipeline_tests.orchestration.projects import PIXEL_KEYS, SAE, rebuilt, versions, with_arrays, with_pixels
from testbed import tiny


def run(bench, **options):
    return load_definitions(bench.write().file).resolve_job_def("sae_pipeline").execute_in_process(**options)


def test_a_run_reports_versions_metadata_checks_and_training_curves(bench):
    with_pixels(bench, rows=16384, latents=128)
    (bench.root / "images" / "red" / "*broken*.png").write_text("no picture")
    result = run(bench)
    made = {
        event.asset_key.to_user_string(): event.materialization for event in result.get_asset_materialization_events()
    }
    assert list(made) == PIXEL_KEYS
    for key, each in made.items():
        assert each.tags["dagster/data_version"] == bench.manifest(key)["fingerprint"]
        assert each.metadata["path"].value == str(bench.store / key)
        assert {"size", "seconds", "computed"} <= each.metadata.keys()
    assert made["memmaps/px/patches"].metadata["train"].value == bench.manifest("shards/px")["counts"]["train"]
    assert "*broken*.png" in made["datasets/images"].metadata["skipped"].value[0]
    assert "data:image/png;base64" in made["saes/s"].metadata["curves"].value
    assert {"fvu", "preview"} <= made["reports/s"].metadata.keys()
    assert next(iter(made["reports/s"].metadata.values())).value == str(bench.store / "reports/s/index.html")
    assert {each.metadata["reason"].value for each in made.values()} == {"first build"}

    checks = {(each.asset_key.path[0], each.check_name): each for each in result.get_asset_check_evaluations()}
    assert {("saes", "beats_pca"), ("saes", "l0_near_k"), ("memmaps", "finite"), ("files", "not_empty")} <= set(checks)
    assert checks["saes", "beats_pca"].severity == dg.AssetCheckSeverity.WARN
    assert [name for name, each in checks.items() if not each.passed] == [("datasets", "all_files_read")]

    last = result.get_asset_observation_events()[-1].asset_observation_data.asset_observation
    assert last.asset_key == dg.AssetKey(["saes", "s"])
    assert {f"train/{name}" for name in ("loss", "fvu", "l0", "lr", "rows_per_second")} <= last.metadata.keys()
    entries = (made["saes/s"].metadata | last.metadata).items()
    assert min(name for name, entry in entries if isinstance(entry.value, int | float)) == "train/fvu"


def test_a_changed_setting_retrains_only_that_sae(bench):
    with_arrays(bench).settings["saes"]["other"] = {"data": "a/x", **SAE}
    bench.build("evals")
    before = versions(bench)
    bench.settings["saes"]["other"]["k"] = 2
    build(bench.write().file, "*evals/s,*evals/other")
    assert rebuilt(bench, before) == {"saes/other", "evals/other"}


def test_adding_a_value_to_a_sweep_trains_only_the_new_variant(bench):
    with_arrays(bench, sweep={"k": [2, 4]})
    assert {"saes/s__k2", "saes/s__k4", "reports/s"} <= set(build(bench.file, "*reports/s"))
    before = versions(bench)
    bench.settings["saes"]["s"]["sweep"]["k"].append(6)
    build(bench.write().file, "*reports/s")
    assert rebuilt(bench, before) == {"reports/s", *(key.replace("/s", "/s__k6") for key in PIXEL_KEYS[4:])}


def test_a_missed_threshold_fails_every_run_until_it_is_changed(bench):
    with_arrays(bench, max_fvu=0.001, max_dead_fraction=1)
    for _ in range(2):
        with pytest.raises(TrainingError, match=r"saes\.s: fvu is 0\.\d+, and `max_fvu` is 0\.001"):
            build(bench.file)
    result = run(bench, raise_on_error=False)
    assert not result.success
    assert [each.check_name for each in result.get_asset_check_evaluations() if not each.passed][-1] == "max_fvu"
    before = versions(bench)
    bench.settings["saes"]["s"]["max_fvu"] = 1
    build(bench.write().file)
    assert rebuilt(bench, before) == {"reports/s"}


@pytest.mark.parametrize("select", ["reports/s__k4", "reports/s"])
def test_no_selection_gets_a_report_past_a_missed_threshold(bench, select):
    with_arrays(bench, max_fvu=0.001, sweep={"k": [4]}).build("evals")
    with pytest.raises(TrainingError, match=rf"`max_fvu` is 0\.001.*Until then {select}(__k4)? is not built"):
        build(bench.file, select, force=True)
    assert not (bench.store / "reports").exists()


def test_a_threshold_on_a_metric_that_was_not_measured_fails(bench):
    with pytest.raises(TrainingError, match="ce_recovered was not measured"):
        build(with_arrays(bench, min_ce_recovered=0.5).file)


def test_a_selection_builds_just_that_and_force_builds_it_again(bench):
    assert list(build(with_pixels(bench).file, "*datasets/images")) == PIXEL_KEYS[:2]
    before = versions(bench)
    assert set(before) == set(PIXEL_KEYS[:2])
    build(bench.file, ["datasets/images"], force=True, workers=1)
    assert rebuilt(bench, before) == {"datasets/images"}
    assert bench.manifest("datasets/images")["work"] == {"computed": 16, "reused": 0}
    with pytest.raises(StoreError, match="memmaps/px/patches has not been built"):
        build(bench.file, "saes/s")


@pytest.mark.parametrize("select", ["saes/ss", 'key:"saes/ss"', "files/a,sae/s", "", [], "((("])
def test_a_mistyped_selection_builds_nothing(bench, select):
    with pytest.raises(ConfigError, match=r"matches no asset.*saes/s"):
        build(with_arrays(bench).file, select)
    assert not bench.store.exists()


def test_an_evaluation_refuses_a_checkpoint_that_is_older_than_its_rows(bench):
    with_pixels(bench).build("saes")
    tiny.write_images(bench.root / "images", range(16, 20))
    bench.build("memmaps")
    with pytest.raises(StoreError, match="saes/s is out of date"):
        build(bench.file, "evals/s")
