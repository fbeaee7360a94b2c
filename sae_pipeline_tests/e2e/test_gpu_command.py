"""The command that checks a GPU, as far as a CPU can run it, where Dagster and litdata are missing."""

import os
import sys
from pathlib import Path

import pytest

from sae_pipeline_tests.e2e.processes import run


@pytest.mark.slow
def test_prepared_elsewhere_it_needs_neither_dagster_nor_litdata(tmp_path):
    command, checkout = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--work"], Path(__file__).parents[2]
    run([*command, tmp_path / "here", "--prepare"], checkout)
    (tmp_path / "here").rename(tmp_path / "there")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(dagster=None, litdata=None)")
    said = run([*command, tmp_path / "there"], checkout, os.environ | {"PYTHONPATH": str(tmp_path)})
    assert said.count("Passed, after") == 5
