import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import dagster as dg
import pytest

from sae_pipeline.engine.store.store import Store
from sae_pipeline_tests.e2e.processes import (
    BIN,
    MATERIALIZE,
    PATIENCE,
    dagster_home,
    free_port,
    listens,
    run,
    serving,
    wait_for,
)
from sae_pipeline_tests.orchestration.projects import versions, with_arrays

pytestmark = pytest.mark.slow


@pytest.fixture
def redis(tmp_path):
    if not shutil.which("redis-server"):
        pytest.skip("redis-server is not on PATH")
    port = free_port()
    with serving(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""], tmp_path / "redis.log"):
        wait_for(lambda: listens(port))
        yield f"redis://127.0.0.1:{port}/0"


@pytest.fixture
def postgres(tmp_path):
    if not (initdb := shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)):
        pytest.skip("PostgreSQL is not installed")
    programs, port = Path(initdb).resolve().parent, str(free_port())
    with tempfile.TemporaryDirectory() as data:  # outside pytest's folder, which only its owner may enter
        options = {"cwd": data}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(data, "postgres")
            options["user"] = "postgres"
        run([initdb, "-D", data, "-U", "dagster", "-A", "trust", "-E", "UTF8", "--no-sync"], **options)
        server = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with serving(server, tmp_path / "postgres.log", **options):
            wait_for(
                lambda: (
                    subprocess.call([programs / "pg_isready", "-q", "-h", "127.0.0.1", "-p", port, "-U", "dagster"])
                    == 0
                )
            )
            yield f"postgresql+psycopg2://dagster@127.0.0.1:{port}/postgres"


def training_run(instance):
    runs = instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED]))
    return next((run for run in runs if instance.all_logs(run.run_id, dg.DagsterEventType.ASSET_OBSERVATION)), None)


def test_two_workers_share_a_run_by_queue_follow_the_project_file_and_stop(bench, tmp_path, redis, postgres):
    with_arrays(bench).settings["compute"] = {"executor": "celery", "celery": {"broker": redis, "backend": redis}}
    bench.write()
    environment = dagster_home(tmp_path / "home", storage={"postgres": {"postgres_url": postgres}})
    environment |= {"CELERY_BROKER_URL": redis, "CELERY_RESULT_BACKEND": redis, "SAE_PROJECT": str(bench.file)}
    with ExitStack() as stack:
        instance = stack.enter_context(dg.DagsterInstance.from_config(environment["DAGSTER_HOME"]))
        for queue in ("dagster", "gpu"):
            worker = [
                BIN / "celery",
                "-A",
                "dagster_celery.app",
                "worker",
                "-Q",
                queue,
                "-n",
                f"{queue}@here",
                "-c",
                "1",
            ]
            stack.enter_context(serving(worker, tmp_path / f"{queue}.log", cwd=tmp_path, env=environment))
        run(MATERIALIZE, tmp_path, environment)
        events = instance.all_logs(instance.get_runs()[0].run_id, dg.DagsterEventType.ENGINE_EVENT)
        facts = {event.step_key: event.dagster_event.engine_event_data.metadata for event in events}
        assert {step: each["Celery worker"].value for step, each in facts.items() if "Celery worker" in each} == {
            "files__a": "dagster@here",
            "memmaps__a__x": "dagster@here",
            "saes__s.train_saes__s": "gpu@here",
            "evals__s": "gpu@here",
            "features__s": "gpu@here",
            "labels__s": "dagster@here",
            "reports__s": "gpu@here",
        }
        assert "reports/s" in versions(bench)

        bench.settings["saes"]["s"]["k"] = 2
        bench.write()
        run(MATERIALIZE, tmp_path, environment)

        before, lock = versions(bench), Store(bench.store).file_lock("saes/s")
        bench.settings["saes"]["s"]["rows"] = 10**11
        bench.write()
        for how in ("Terminate", "Ctrl-C"):
            with serving(MATERIALIZE, tmp_path / "endless.log", cwd=tmp_path, env=environment) as process:
                endless = wait_for(lambda: training_run(instance))
                if how == "Terminate":
                    instance.report_run_canceling(endless)
                else:
                    process.send_signal(signal.SIGINT)
                process.wait(PATIENCE)
            with lock.acquire(timeout=PATIENCE):  # so the step has let go
                assert versions(bench) == before
            assert instance.get_run_by_id(endless.run_id).status.name == ("FAILURE", "CANCELED")[how == "Terminate"]
        assert "WorkerLostError" not in (tmp_path / "gpu.log").read_text()
    assert bench.manifest("saes/s")["config"]["k"] == 2
    assert not list((tmp_path / "home").rglob("*.db"))
