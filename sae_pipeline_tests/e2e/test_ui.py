import re

import dagster as dg
import pytest

from sae_pipeline_tests import browser
from sae_pipeline_tests.e2e.processes import BIN, dagster_home, free_port, listens, run, serving, wait_for
from sae_pipeline_tests.orchestration.projects import versions, with_arrays

pytestmark = pytest.mark.slow


@pytest.fixture
def ui(bench, tmp_path):
    """A page on `dagster dev`, started as a new user would, and that server's instance."""
    run([BIN / "sae-pipeline", "init", bench.root])
    with_arrays(bench).settings["schedule"] = {"enabled": False}
    bench.write()
    port, environment = free_port(), dagster_home(tmp_path / "home")
    command = [BIN / "dagster", "dev", "--host", "127.0.0.1", "--port", str(port)]
    with (
        dg.DagsterInstance.from_config(environment["DAGSTER_HOME"]) as instance,
        serving(command, tmp_path / "log", cwd=bench.root, env=environment),
        browser.page(1600, 900) as page,
    ):
        wait_for(lambda: listens(port))
        page.visit = lambda path: page.goto(f"http://127.0.0.1:{port}/{path}")
        page.keep = lambda name: page.screenshot(path=tmp_path / f"{name}.png")
        # The page's requests are let through only while Playwright is being called.
        page.until = lambda condition: wait_for(condition, lambda seconds: page.wait_for_timeout(1000 * seconds))
        yield page, instance
        page.keep("last")


def materialize(page, instance, button):
    earlier = len(instance.get_runs())
    page.get_by_role("button", name=button).first.click()
    return page.until(lambda: len(runs := instance.get_runs()) > earlier and runs[0].run_id)


def final_status(page, instance, run_id):
    page.until(lambda: instance.get_run_by_id(run_id).is_finished)
    return instance.get_run_by_id(run_id).status


def test_a_newcomer_builds_edits_watches_and_cancels(ui, bench):
    page, instance = ui
    page.visit("asset-groups")
    for group in ("1_files", "4_memmaps", "5_saes", "6_evals", "7_reports"):
        page.get_by_text(group).first.wait_for()
    assert final_status(page, instance, materialize(page, instance, "Materialize all")) == dg.DagsterRunStatus.SUCCESS
    built = versions(bench)
    assert "reports/s" in built

    page.get_by_role("button", name="Materialize all").click(modifiers=["Shift"])
    for line in ("device: cpu", "workers: 0", "force: false"):
        page.get_by_role("dialog").get_by_text(line).wait_for()

    page.visit("assets/saes/s")
    page.get_by_text("A trained topk SAE with 4 active latents per row.").first.wait_for()
    page.get_by_text("pca_fvu").first.wait_for()
    page.keep("asset")
    page.visit("assets/reports/s")
    page.get_by_text("reports/s/index.html").first.wait_for()
    page.keep("report")

    page.visit("assets/evals/s")
    page.get_by_text("Plots", exact=True).click()
    page.get_by_text("FVU", exact=True).first.wait_for()
    page.keep("evals")
    for limit, status in ((0.001, dg.DagsterRunStatus.FAILURE), (None, dg.DagsterRunStatus.SUCCESS)):
        bench.settings["saes"]["s"]["max_fvu"] = limit
        bench.write()
        page.visit("assets/evals/s")
        judged = materialize(page, instance, "Materialize")
        assert final_status(page, instance, judged) == status
        checks = instance.all_logs(judged, dg.DagsterEventType.ASSET_CHECK_EVALUATION)
        verdicts = {each.check_name: each.passed for each in (log.dagster_event.event_specific_data for log in checks)}
        assert verdicts["max_fvu"] == (limit is None)

    bench.settings["saes"]["s"]["rows"] = 2 * 10**8
    bench.write()
    page.visit("asset-groups")
    page.get_by_role("button", name="Reload definitions").click()
    page.get_by_text("Definitions reloaded").wait_for()
    page.visit("locations/sae_pipeline/asset-groups/5_saes")
    page.get_by_text("Unsynced").first.wait_for()
    page.keep("stale")
    for group in ("6_evals", "7_reports"):
        page.visit(f"locations/sae_pipeline/asset-groups/{group}")
        page.get_by_text("Unsynced").first.wait_for()

    page.visit("assets/saes/s")
    training = materialize(page, instance, "Materialize")
    page.visit(f"runs/{training}")
    page.get_by_text(re.compile(r"Training: \d+% of .* rows/s, about .* left")).first.wait_for()
    page.keep("run")
    page.until(lambda: instance.all_logs(training, dg.DagsterEventType.ASSET_OBSERVATION))
    page.visit("assets/saes/s")
    page.get_by_text("Plots", exact=True).click()
    page.get_by_text("train/fvu").first.wait_for()
    page.keep("plots")
    assert not instance.get_run_by_id(training).is_finished

    page.visit(f"runs/{training}")
    page.get_by_role("button", name="Terminate").first.click()
    page.get_by_role("dialog").get_by_role("button", name="Terminate").click()
    assert final_status(page, instance, training) == dg.DagsterRunStatus.CANCELED
    assert list(bench.store.glob(".work/saes/s/*/checkpoints/step-*"))
    assert versions(bench) == built
