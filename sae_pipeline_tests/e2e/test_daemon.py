import dagster as dg
import pytest

from sae_pipeline_tests.e2e.processes import BIN, dagster_home, serving, wait_for
from sae_pipeline_tests.orchestration.projects import PIXEL_KEYS, rebuilt, versions, with_arrays, with_pixels
from testbed import tiny

pytestmark = pytest.mark.slow


def test_the_daemon_answers_a_new_file_with_one_run_and_then_skips(bench, tmp_path):
    arrays = with_arrays(bench).settings["activations"]
    with_pixels(bench).settings["activations"] |= arrays
    bench.settings["schedule"] = {"enabled": False, "sensor": True, "sensor_seconds": 1, "settle_seconds": 2}
    bench.build()
    before, weights = versions(bench), (bench.store / "saes/s/sae_weights.safetensors").read_bytes()
    environment, log = dagster_home(tmp_path / "home"), tmp_path / "log"

    def skips():
        return log.read_text().count("skipped: Everything is up to date.")

    with (
        dg.DagsterInstance.from_config(environment["DAGSTER_HOME"]) as instance,
        serving([BIN / "dagster-daemon", "run", "-m", "sae_pipeline"], log, cwd=bench.root, env=environment),
    ):
        wait_for(skips)
        assert instance.get_runs() == []
        tiny.write_images(bench.root / "images", range(16, 22))
        run = wait_for(lambda: next((run for run in instance.get_runs() if run.is_finished), None))
        seen = skips()
        wait_for(lambda: skips() >= seen + 2)
        assert [each.run_id for each in instance.get_runs()] == [run.run_id]
        checked = instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
    assert run.is_success
    assert {key.to_user_string() for key in run.asset_selection} == rebuilt(bench, before) == set(PIXEL_KEYS)
    assert len(checked) > len(PIXEL_KEYS)
    assert bench.manifest("datasets/images")["work"] == {"computed": 6, "reused": 16}
    assert (bench.store / "saes/s/sae_weights.safetensors").read_bytes() != weights
    assert "Waiting for run" in log.read_text()
