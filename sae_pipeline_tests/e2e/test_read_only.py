"""Stores and installations that cannot be written to."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import sae_pipeline
from sae_pipeline_tests.e2e.processes import BIN, run
from sae_pipeline_tests.orchestration.projects import with_arrays, with_pixels
from sae_pipeline_tests.reports.contents import assert_shows_its_sae
from testbed import tiny


@pytest.fixture
def unprivileged():
    """What to put in front of a command so that file modes bind it, which they do not for root."""
    if os.geteuid():
        return []
    if not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to obey file modes")
    return ["setpriv", "--bounding-set=-dac_override,-dac_read_search", "--inh-caps=-all"]


@pytest.fixture
def protect():
    folders = []
    yield lambda folder: (folders.append(folder), run(["chmod", "-R", "a-w", folder]))
    for folder in folders:
        run(["chmod", "-R", "u+w", folder])


@pytest.mark.slow
def test_a_read_only_store_that_is_up_to_date_passes(bench, unprivileged, protect):
    def command(*arguments, succeeds=True):
        return run([*unprivileged, BIN / "sae-pipeline", *arguments], bench.root, succeeds=succeeds)

    with_pixels(bench).build()
    tiny.write_images(bench.root / "images", [20])
    bench.build()
    (bench.root / "images/red/image000.png").touch()  # as any copy of the data would
    shutil.rmtree(bench.store / ".locks")
    protect(bench.store)
    assert command("build").count("is up to date") == 9
    assert command("verify").endswith("Every artifact is sound.\n")
    planned = command("gc", "--dry-run")
    assert ".versions/datasets/images/" in planned
    assert "alone" not in planned
    assert "read-only" in command("gc", succeeds=False)
    bench.settings["saes"]["s"]["k"] = 3
    bench.write()
    assert "saes/s must be built (k changed from 4 to 3)" in command("build", succeeds=False)


@pytest.mark.slow
def test_a_read_only_installation_with_no_home_trains(bench, tmp_path, unprivileged, protect):
    installed = tmp_path / "installed"
    shutil.copytree(Path(sae_pipeline.__file__).parent, installed / "sae_pipeline", ignore=lambda *_: ["__pycache__"])
    protect(installed)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    environment |= {"PYTHONPATH": str(installed), "HOME": str(installed)}
    code = "import sae_pipeline as s; s.build(); print(s.__file__)"
    output = run([*unprivileged, sys.executable, "-c", code], with_arrays(bench).root, environment)
    assert str(installed / "sae_pipeline") in output
    assert output.count("Set NUMBA_CACHE_DIR") == 1
    assert_shows_its_sae(bench, "s")
