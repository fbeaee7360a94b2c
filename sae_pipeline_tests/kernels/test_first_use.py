import os
import sys

import pytest

from sae_pipeline_tests.e2e.processes import run
from sae_pipeline_tests.orchestration.projects import with_arrays


@pytest.mark.slow
def test_compiling_is_announced_unless_it_was_done_ahead(bench, tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    ask = "import logging as l, sae_pipeline.kernels.first_use as f; l.basicConfig(level=20); f.announce('cpu', l)"
    assert "Compiling" in run([sys.executable, "-c", ask], env=environment)
    run([sys.executable, "-m", "sae_pipeline.kernels.first_use"], env=environment)
    ahead, build = set((tmp_path / "cache").glob("*/sums.adam*.nbc")), "import sae_pipeline as s; s.build()"
    said = run([sys.executable, "-c", build], with_arrays(bench).root, environment)
    assert "Training topk" in said
    assert "Compiling" not in said
    assert ahead
