"""What a streamed training says of its progress, on a clock of the test's own."""

import re
from types import SimpleNamespace

import pytest

from sae_pipeline.activations.harvest import collect
from sae_pipeline.dictionary.training import loop, pass_progress
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.pipeline.runner import run_step
from sae_pipeline.engine.runtime import Runtime


def test_the_time_left_is_true_from_the_first_round_and_the_weights_are_unchanged(text_bench, monkeypatch, caplog):
    streamed = {"cache": False, "sample_rows": 512, "round_rows": 4096, "batch_size": 4}
    text_bench.settings["activations"]["lm"] |= streamed
    text_bench.settings["saes"]["s"] |= {"sweep": {"seed": [0, 1]}}
    text_bench.build("saes")
    weights = (text_bench.store / "saes/s__seed1/sae_weights.safetensors").read_bytes()

    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now

    def taking(seconds, function):
        def timed(*arguments):
            clock.now += seconds
            return function(*arguments)

        return timed

    monkeypatch.setattr(collect, "KeptRows", taking(1.0, collect.KeptRows))  # once for each batch of the model
    monkeypatch.setattr(Trainer, "step", taking(0.4, Trainer.step))
    for module in (loop, pass_progress):
        monkeypatch.setattr(module, "time", clock)
    said = []

    def note(record):
        found = re.match(r"Training: (\d+)% of .* about (\d+):(\d+) left", record.getMessage())
        if found:
            said.append((clock.now, int(found[1]), 60 * int(found[2]) + int(found[3])))

    caplog.handler.addFilter(note)
    with caplog.at_level("INFO", "sae_pipeline"):
        run_step(text_bench.pipeline(), ["saes/s__seed0", "saes/s__seed1"], Runtime(force=True))
    caplog.handler.removeFilter(note)

    assert said[0][0] < 5
    assert len(said) > 8
    for at, share, left in said:
        assert share == pytest.approx(100 * at / clock.now, abs=12)
        assert left == pytest.approx(clock.now - at, abs=0.2 * clock.now)
    assert (text_bench.store / "saes/s__seed1/sae_weights.safetensors").read_bytes() == weights
