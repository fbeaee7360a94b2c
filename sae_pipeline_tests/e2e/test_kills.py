import json
import sys
from pathlib import Path

import pytest

from sae_pipeline_tests.e2e.processes import run


@pytest.mark.slow
def test_a_kill_in_each_stage_leaves_whole_versions_and_the_next_run_equals_a_clean_build():
    output = run([sys.executable, "-m", "benchmarks.faults", "--kills", "16", "--seed", "1"], Path(__file__).parents[2])
    figures = json.loads(output[output.index('{\n "kills"') :])  # the run fails at the first store that is not whole
    killed_stages = {key.partition("/")[0] for key, kills in figures["by asset"].items() if kills}
    assert killed_stages >= {"datasets", "shards", "memmaps", "saes", "evals", "features", "reports"}
    assert figures["bit-identical to the clean build"] >= figures["kills"] - figures["during an update"] > 0
