import re
from types import SimpleNamespace

import numpy as np
import pytest

from sae_pipeline.engine import progress as module

RUNS = {
    "steady": [0.05] * 4000,
    "loading and compiling first": [40, 12, 3, *[0.05] * 1200],
    "one slow second step": [0.05, 30, *[0.05] * 4000],
    "in bursts": [*[9, *[0.001] * 99] * 30],
    "a few long rounds": [200, *[60] * 12],
    "noisy": np.random.default_rng(0).exponential(0.2, 2000).tolist(),
}


@pytest.mark.parametrize("durations", RUNS.values(), ids=RUNS)
def test_every_estimate_is_within_a_factor_of_two(durations, monkeypatch):
    clock, said = SimpleNamespace(now=0.0), []
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    log = SimpleNamespace(info=lambda line: said.append((sum(durations) - clock.now, line)))
    progress = module.Progress(log, "Work", len(durations), "steps")
    for duration in durations:
        clock.now += duration
        progress.advance()
    assert re.fullmatch(r"Work: \d+% of [\d,]+ steps", said[0][1])
    estimates = [(left, found) for left, line in said if (found := re.search(r"about (\d+):(\d\d) left", line))]
    assert len(estimates) >= len(said) / 3
    for left, found in estimates:
        assert left < 20 or 0.5 <= (60 * int(found[1]) + int(found[2])) / left <= 2
