"""Runs with an explicit selection of checks, launched from definitions that are older than the project file."""

import logging
from types import SimpleNamespace

import dagster as dg
import pytest

from sae_pipeline import load_definitions
from sae_pipeline.orchestration import observations
from sae_pipeline_tests.orchestration.projects import PIXEL_KEYS, versions, with_arrays, with_pixels


def launch(bench, shown, assets, checks_of=None):
    """The UI selects from the definitions that it has `shown`, and the run's process loads them anew."""
    checks = [
        check
        for definition in shown.assets
        for check in definition.check_keys
        if check.asset_key.to_user_string() in (checks_of or assets)
    ]
    job = load_definitions(bench.write().file).resolve_job_def("sae_pipeline")
    selection = {dg.AssetKey(key.split("/")) for key in assets}
    subset = job.get_subset(asset_selection=selection, asset_check_selection=set(checks))
    return subset.execute_in_process(raise_on_error=False)


def verdicts(result):
    return {(each.asset_key.path[-1], each.check_name): each.passed for each in result.get_asset_check_evaluations()}


def failure(result):
    (event,) = result.get_step_failure_events()
    return event.step_failure_data.error.message


@pytest.mark.parametrize(("before", "now"), [(None, 0.001), (None, 2), (0.001, None)])
def test_a_threshold_that_was_added_or_removed_needs_no_reload(bench, before, now):
    shown = load_definitions(with_arrays(bench, max_fvu=before).file)
    bench.build("evals")
    bench.settings["saes"]["s"] |= {"max_fvu": now, "on_new_data": "continue"}
    result = launch(bench, shown, ["saes/s", "evals/s"])
    assert result.success == verdicts(result)["s", "max_fvu"] == (now != 0.001)
    assert result.success or "`max_fvu` is 0.001" in failure(result)


@pytest.mark.parametrize("edit", ["k", "context", "model", "path", "half built"])
def test_a_report_is_not_called_up_to_date_after_an_edit_upstream(bench, edit):
    shown = load_definitions(with_pixels(bench).file)
    bench.build()
    if edit == "k":
        bench.settings["saes"]["s"]["k"] = 2
    elif edit == "model":
        bench.settings["activations"]["px"]["patch_size"] = 2
    elif edit == "path":
        bench.settings["datasets"]["images"]["path"] = "images/red"
    else:
        bench.settings["datasets"]["images"]["val_fraction"] = 0.5
    if edit == "half built":
        bench.build("datasets")
    result = launch(bench, shown, ["reports/s"])
    assert not result.get_asset_materialization_events()
    assert "is older than the project file" in failure(result)
    assert "'*" in failure(result)


def test_a_harmless_edit_upstream_holds_nothing_up(bench):
    shown = load_definitions(with_pixels(bench).file)
    bench.build()
    (bench.root / "images").rename(bench.root / "photos")
    bench.settings["datasets"]["images"]["path"] = "photos"
    assert launch(bench, shown, ["reports/s"]).success


@pytest.fixture
def streamed(bench):
    with_pixels(bench, sweep={"k": [2, 4]}).settings["activations"]["px"]["cache"] = False
    bench.write()
    return bench


def test_a_streamed_saes_checks_run_alone_and_build_nothing(streamed):
    streamed.build("saes")
    before, result = versions(streamed), launch(streamed, load_definitions(streamed.file), [], ["saes/s__k4"])
    assert verdicts(result) == {("s__k4", name): passed for name, (passed, _) in streamed.checks("saes/s__k4").items()}
    assert (versions(streamed), result.get_asset_materialization_events()) == (before, [])


def test_a_shared_step_is_named_after_its_set(streamed):
    (step,) = [
        each for each in load_definitions(streamed.file).assets if len(each.keys) == 2 and "saes" in str(each.keys)
    ]
    assert step.op.name == "train_saes_on_px"


def numbers(materialization):
    return sorted(name for name, entry in materialization.metadata.items() if isinstance(entry.value, int | float))


def test_fvu_is_the_first_plot_and_a_run_that_builds_nothing_adds_no_point(bench):
    shown = load_definitions(with_pixels(bench).file)
    first, second = (launch(bench, shown, PIXEL_KEYS).get_asset_materialization_events() for _ in range(2))
    assert numbers(next(each for each in first if each.asset_key.path[0] == "evals").materialization)[0] == "FVU"
    assert len(second) == len(PIXEL_KEYS)
    assert [numbers(each.materialization) for each in second] == [[]] * len(PIXEL_KEYS)


def test_observations_thin_out_and_start_with_the_time_left(bench, monkeypatch):
    node, clock = with_arrays(bench).pipeline().graph["saes/s"], [0]
    monkeypatch.setattr(observations, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    events = []
    context = SimpleNamespace(log=logging.Logger("run"), log_event=events.append)
    observer = observations.Observer(context, lambda key: dg.AssetKey(key.split("/")))
    with observer.watching():
        context.log.info("Training: 10% of 1,000 rows, 5 rows/s, about 3 min left")
        for clock[0] in range(3600):
            observer.observe(node, {"step": clock[0], "fvu": 0.5})
    first_rows = [next(iter(event.metadata.values())).value for event in events]
    assert len(first_rows) < 60
    assert (first_rows[0], first_rows[-1]) == ("step 0, about 3 min left", "step 3,599")
