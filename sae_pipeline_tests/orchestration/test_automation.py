import re
import shutil
import time

import dagster as dg
import pytest

from sae_pipeline import load_definitions
from sae_pipeline.engine.store.store import Store
from sae_pipeline.errors import DataError
from sae_pipeline.orchestration import automation
from sae_pipeline_tests.disk_faults import fail_reads
from sae_pipeline_tests.orchestration.projects import PIXEL_KEYS, SAE, versions, with_arrays, with_pixels
from testbed import tiny
from testbed.workbench import Workbench

Status = dg.DagsterRunStatus


class Lab:
    """A built project with two independent branches, and the definitions that a daemon would hold."""

    def __init__(self, bench, instance):
        self.bench, self.instance = bench, instance
        self.definitions = load_definitions(bench.file)

    def edit(self, section, **values):
        self.bench.settings[section] |= values
        self.bench.write()

    def add_image(self, seed=99):
        time.sleep(0.05)  # file times are coarser than the clock
        tiny.write_images(self.bench.root / "images", [seed])

    def tick(self):
        """The requested keys, or the reason for skipping."""
        context = dg.build_sensor_context(instance=self.instance, definitions=self.definitions)
        data = self.definitions.sensors[0].evaluate_tick(context)
        self.request = data.run_requests[0] if data.run_requests else None
        return [key.to_user_string() for key in self.request.asset_selection] if self.request else data.skip_message

    def run(self):
        """Carries out the last request, and says whether it succeeded."""
        options = {"asset_selection": self.request.asset_selection, "tags": self.request.tags, "raise_on_error": False}
        job = self.definitions.resolve_job_def("sae_pipeline")
        self.result = job.execute_in_process(instance=self.instance, **options)
        return self.result.success

    def record(self, status, automatic=True):
        """Adds the last request to the history, without doing its work."""
        job = self.definitions.resolve_job_def("sae_pipeline")
        options = {"tags": self.request.tags if automatic else {}, "asset_selection": set(self.request.asset_selection)}
        run = self.instance.create_run_for_job(job, **options)
        for kind in ["PIPELINE_START", *([f"PIPELINE_{status.name}"] if status != Status.STARTED else [])]:
            self.instance.report_dagster_event(dg.DagsterEvent(kind, job.name), run.run_id)
        return run


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    bench = Workbench(tmp_path_factory.mktemp("built"))
    arrays = with_arrays(bench).settings["activations"]
    with_pixels(bench).settings["activations"] |= arrays
    bench.build()
    return bench


@pytest.fixture
def lab(built, bench):
    shutil.copytree(built.root, bench.root, symlinks=True, dirs_exist_ok=True)
    bench.settings = {key: dict(value) if isinstance(value, dict) else value for key, value in built.settings.items()}
    with dg.DagsterInstance.ephemeral() as instance:
        yield Lab(bench, instance)


def test_the_schedule_decides_as_the_sensor_does_and_only_one_asks_at_a_time(lab, monkeypatch):
    (schedule,) = lab.definitions.schedules
    with dg.instance_for_test() as instance, dg.build_schedule_context(instance) as context:
        assert schedule(context).skip_message == lab.tick() == "Everything is up to date."
        lab.add_image()
        assert [key.to_user_string() for key in schedule(context).asset_selection] == PIXEL_KEYS
        assert lab.tick() == "The schedule has just asked for a run."
        monkeypatch.setattr(automation, "_LAUNCH_SECONDS", 0)
        assert lab.tick() == PIXEL_KEYS


def test_a_new_file_requests_exactly_what_is_downstream_once(lab):
    lab.add_image()
    assert lab.tick() == PIXEL_KEYS
    assert lab.request.tags[automation.REASON] == "files/images: raw files changed"
    assert lab.run()
    assert lab.tick() == "Everything is up to date."


def test_an_edited_setting_is_seen_without_a_reload_and_a_new_asset_asks_for_one(lab):
    lab.edit("saes", new={"data": "a/x"})
    assert lab.tick() == "saes/new is new in the project file; reload the definitions."
    lab.edit("saes", s={"data": "px/patches", **SAE, "k": 2})
    assert lab.tick() == PIXEL_KEYS[4:]


def test_a_folder_that_is_still_changing_is_waited_for(lab):
    lab.edit("schedule", settle_seconds=3600)
    lab.add_image()
    assert lab.tick() == "files/images is waiting for its files to settle for 3600 s."


def test_a_run_in_flight_is_waited_for_and_a_killed_one_is_not(lab, monkeypatch):
    lab.add_image()
    lab.tick()
    request, run = lab.request, lab.record(Status.STARTED)
    assert lab.tick() == f"Waiting for run {run.run_id[:8]} to finish."
    monkeypatch.setattr(automation, "_SILENT_SECONDS", 0)
    with Store(lab.bench.store).file_lock("saes/s"):
        assert lab.tick().startswith("Waiting for run")
    lab.tick()
    assert lab.request.asset_selection == request.asset_selection


def test_a_failure_is_retried_a_bounded_number_of_times_for_each_change(lab):
    lab.edit("schedule", max_attempts=2)
    for seed in (98, 99):
        lab.add_image(seed)
        for automatic in (True, False, True):
            assert lab.tick() == PIXEL_KEYS
            lab.record(Status.FAILURE, automatic)
        assert lab.tick().startswith("files/images has failed 2 times")


def test_a_cancelled_run_is_not_launched_again_until_something_changes(lab, monkeypatch):
    lab.add_image()
    lab.tick()
    lab.record(Status.CANCELED)
    monkeypatch.setattr(automation, "_HISTORY", 2)
    for _ in range(3):
        lab.instance.add_run(dg.DagsterRun("another_teams_job", status=Status.SUCCESS))
    assert "was cancelled" in lab.tick()
    lab.add_image(100)
    assert lab.tick() == PIXEL_KEYS


@pytest.mark.parametrize("has_history", [True, False])
@pytest.mark.parametrize("status", [Status.CANCELED, Status.FAILURE])
def test_a_later_run_by_hand_ends_a_hold(lab, status, has_history):
    lab.edit("schedule", max_attempts=1)
    lab.add_image()
    lab.tick()
    lab.record(status)
    assert "materialize it by hand" in lab.tick()
    if has_history:
        lab.request = dg.RunRequest(asset_selection=[dg.AssetKey(key.split("/")) for key in PIXEL_KEYS[:5]])
        assert lab.run()
    else:
        lab.bench.build("saes")
    assert lab.tick() == PIXEL_KEYS[5:]


@pytest.mark.parametrize("mount_point_stays", [False, True])
def test_a_vanished_folder_is_an_error_that_holds_up_only_its_own_assets(lab, mount_point_stays):
    shutil.rmtree(lab.bench.root / "images")
    if mount_point_stays:
        (lab.bench.root / "images").mkdir()
    with pytest.raises(DataError, match=r"datasets\.images: .*images.*untouched"):
        lab.tick()
    (lab.bench.store / "memmaps/a/x").unlink()
    assert lab.tick() == ["memmaps/a/x"]


def test_a_repair_requests_the_damaged_assets_and_what_puts_them_in_order(lab):
    (lab.bench.store / "saes/s/cfg.json").unlink()
    assert lab.tick() == ["saes/s"]
    (lab.bench.store / "reports/s/index.html").unlink()
    assert lab.tick() == PIXEL_KEYS[4:]


def test_an_sae_can_opt_out(lab):
    lab.edit("saes", s={"data": "px/patches", **SAE, "auto_retrain": False})
    lab.add_image()
    assert lab.tick() == PIXEL_KEYS[:4]
    lab.bench.build("memmaps")
    assert lab.tick() == "saes/s is out of date, and has `auto_retrain: false`."


def test_no_tick_publishes_the_report_of_an_sae_that_misses_a_threshold(lab):
    lab.edit("saes", s={"data": "px/patches", **SAE, "k": 2, "max_fvu": 0.001})
    lab.definitions, report = load_definitions(lab.bench.file), versions(lab.bench)["reports/s"]
    assert lab.tick() == PIXEL_KEYS[4:]
    assert not lab.run()
    for _ in range(2):
        assert re.fullmatch(r"evals/s fails a check, .* fvu is 0\.\d+, and `max_fvu` is 0\.001\. Improve.*", lab.tick())
    assert versions(lab.bench)["reports/s"] == report
    lab.edit("saes", s={"data": "px/patches", **SAE, "k": 2, "max_fvu": 2})
    assert lab.tick() == ["evals/s", "reports/s"]
    assert lab.run()
    assert lab.tick() == "Everything is up to date."


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_new_or_tighter_threshold_is_judged_with_no_retraining(lab, reloaded):
    before = versions(lab.bench)
    for limit, passes in ((2, True), (0.001, False), (None, True)):
        lab.edit("saes", s={"data": "px/patches", **SAE, "max_fvu": limit})
        if reloaded and limit:
            lab.definitions = load_definitions(lab.bench.file)
        assert lab.tick() == ["evals/s"]
        assert lab.request.tags[automation.REASON] == "evals/s: its thresholds changed"
        assert lab.run() == passes
        assert [each.passed for each in lab.result.get_asset_check_evaluations() if each.check_name == "max_fvu"] == [
            passes
        ]
        assert lab.tick().startswith("Everything is up to date" if passes else "evals/s fails a check")
    assert versions(lab.bench) == before


def test_a_file_that_stays_unreadable_is_tried_a_bounded_number_of_times(lab, monkeypatch):
    lab.edit("schedule", max_attempts=2)
    lab.add_image()
    fail_reads(monkeypatch, "image099.png", times=99)
    for _ in range(2):
        assert "datasets/images" in lab.tick()
        assert lab.run()
    assert lab.tick() == "Everything is up to date."
    lab.edit("saes", s={"data": "px/patches", **SAE, "k": 2})
    assert "saes/s" in lab.tick()
