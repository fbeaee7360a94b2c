"""Whole runs through the store: resuming, failing, and what is published."""

import itertools
import json
import logging
import re
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sae_pipeline import load_sae, open_activations
from sae_pipeline.dictionary.training.history import read_history
from sae_pipeline.dictionary.training.optimizer import Optimizer
from sae_pipeline.dictionary.training.step import Trainer
from sae_pipeline.engine.pipeline.maintenance import collect_garbage
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import ConfigError, DataError, StoreError, TrainingError
from testbed import tiny
from testbed.trainers import fvu
from testbed.workbench import after_waiting

SIGNALLED_AT_STEP_70 = """
import os, sys
from sae_pipeline import build
from sae_pipeline.dictionary.training.step import Trainer
step = Trainer.step
send = lambda: os.kill(os.getpid(), int(sys.argv[2]))
Trainer.step = lambda self, batches: (self.steps_done == 70 and send(), step(self, batches))
build(sys.argv[1], "+saes/s")
"""
OWN_ARCHITECTURE = """
import torch
from sae_pipeline import Sae

class Mine(Sae):
    def __init__(self, width, config):
        super().__init__(width, config)
        self.gain = torch.nn.Parameter(torch.ones(()))

    def activate(self, pre):
        return self.gain * pre * (pre >= pre.topk(self.k).values[..., -1:])
"""


def checkpoint_bytes(bench):
    return [(bench.store / "saes/s" / name).read_bytes() for name in ("cfg.json", "sae_weights.safetensors")]


def interrupt(bench, monkeypatch, at=70):
    """Ctrl-C in the middle of that step."""
    step = Optimizer.step
    calls = itertools.count(1)

    def interrupted(self):
        if next(calls) == at:
            signal.raise_signal(signal.SIGINT)
        step(self)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    try:
        with monkeypatch.context() as patch:
            patch.setattr(Optimizer, "step", interrupted)
            with pytest.raises(KeyboardInterrupt):
                bench.build("saes")
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert not (bench.store / "saes/s").exists()


def assert_resumes_exactly(bench, caplog, step):
    with caplog.at_level(logging.INFO, "sae_pipeline"):
        bench.build("saes")
    assert f"Resuming from the checkpoint at step {step} of 120" in caplog.text
    assert bench.manifest("saes/s")["work"] == {"computed": (120 - step) * 128, "reused": step * 128}
    resumed, history = checkpoint_bytes(bench), read_history(bench.store / "saes/s")
    bench.build("saes", Runtime(force=True))
    assert bench.manifest("saes/s")["work"]["reused"] == 0
    assert resumed == checkpoint_bytes(bench)
    assert [point["loss"] for point in history] == [point["loss"] for point in read_history(bench.store / "saes/s")]


@pytest.mark.parametrize(
    "settings", [{}, {"architecture": "jumprelu", "shuffle_rows": 1000, "buffer_rows": 900}], ids=str
)
@pytest.mark.parametrize("step", [1, 67, 70])
def test_ctrl_c_writes_a_checkpoint_on_the_way_out(array_bench, monkeypatch, caplog, settings, step):
    array_bench.settings["saes"]["s"] |= settings
    with caplog.at_level(logging.INFO, "sae_pipeline"):
        interrupt(array_bench, monkeypatch, step)
    assert caplog.text.count(f"wrote a checkpoint at step {step} of 120") == 1
    assert_resumes_exactly(array_bench, caplog, step)


def test_an_interrupt_that_is_raised_in_the_middle_of_a_step_saves_nothing_half_done(array_bench, monkeypatch, caplog):
    array_bench.settings["saes"]["s"]["checkpoint_every"] = 25
    monkeypatch.setattr(signal, "raise_signal", lambda number: signal.default_int_handler(number, None))
    interrupt(array_bench, monkeypatch)
    assert_resumes_exactly(array_bench, caplog, 50)


@pytest.mark.parametrize(("how", "step"), [(signal.SIGKILL, 50), (signal.SIGTERM, 71)])
def test_a_signal_then_resume(array_bench, caplog, how, step):
    array_bench.settings["saes"]["s"]["checkpoint_every"] = 25
    array_bench.build("memmaps")
    command = [sys.executable, "-c", SIGNALLED_AT_STEP_70, array_bench.file, str(how.value)]
    assert subprocess.run(command, capture_output=True).returncode in (-how, 1, -signal.SIGINT)
    assert_resumes_exactly(array_bench, caplog, step)


@pytest.mark.parametrize(("change", "cause"), [("lr", "`lr`"), ("data", "the training rows of rows/x")])
def test_an_overtaken_training_is_set_aside_until_gc(array_bench, monkeypatch, caplog, change, cause):
    interrupt(array_bench, monkeypatch, 119)
    if change == "lr":
        array_bench.settings["saes"]["s"]["lr"] = 0.001
    else:
        np.save(array_bench.root / "rows.npy", tiny.planted_rows(8200)[0])
    array_bench.build("saes")
    said = re.search(
        rf"Set aside .* of saes/s at step 119, since {cause} changed\. `load_sae` opens (\S+)", caplog.text
    )
    assert load_sae(said[1]).metadata["step"] == 119
    assert array_bench.store / ".aside/saes/s" in collect_garbage(array_bench.pipeline()).paths
    assert not Path(said[1]).exists()


def test_a_training_that_was_set_aside_is_taken_up_when_its_settings_return(array_bench, monkeypatch, caplog):
    interrupt(array_bench, monkeypatch)
    array_bench.settings["saes"]["s"]["seed"] = 1
    array_bench.build("saes")
    del array_bench.settings["saes"]["s"]["seed"]
    assert_resumes_exactly(array_bench, caplog, 70)


def test_forcing_resumes_an_unfinished_training_too(array_bench, monkeypatch):
    interrupt(array_bench, monkeypatch)
    array_bench.materialize("saes/s", Runtime(force=True))
    assert array_bench.manifest("saes/s")["details"]["training"]["resumed_from_step"] == 70


@pytest.mark.parametrize(
    "failing",
    ["analysis.evaluation.reconstruction.summarize", "web.pictures.draw_curves", "engine.store.draft.Draft.publish"],
)
def test_a_failure_after_the_last_step_costs_no_training(array_bench, monkeypatch, failing):
    array_bench.build("memmaps")
    with monkeypatch.context() as patch:
        patch.setattr(f"sae_pipeline.{failing}", lambda *arguments: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            array_bench.build("saes")
    with monkeypatch.context() as patch:
        patch.delattr(Trainer, "step")
        array_bench.build("saes")
    assert array_bench.manifest("saes/s")["work"] == {"computed": 0, "reused": 120 * 128}
    rescued = checkpoint_bytes(array_bench)
    array_bench.build("saes", Runtime(force=True))
    assert checkpoint_bytes(array_bench) == rescued


@pytest.mark.parametrize(("filler", "named"), [(0, "zero, as padding is"), (7, "one and the same row")])
@pytest.mark.parametrize("order", ["C", "F"])
def test_padding_that_flatters_l0_is_named(array_bench, filler, named, order):
    rows = tiny.planted_rows(8192)[0]
    rows[np.random.default_rng(0).random(len(rows)) < 0.95] *= 0.0
    rows[~rows.any(1)] += filler
    np.save(array_bench.root / "rows.npy", np.asarray(rows, order=order))
    array_bench.settings["saes"]["s"] |= {"architecture": "batchtopk", "k": 2, "latents": 128}
    array_bench.build("saes")
    assert f"About 95% of the rows are {named}" in array_bench.manifest("memmaps/rows/x")["warnings"][0]
    (warning,) = array_bench.manifest("saes/s")["warnings"]
    real = torch.from_numpy(rows[(rows != filler).any(1)])
    l0 = float((load_sae(array_bench.store / "saes/s").encode(real) != 0).sum(1).float().mean())
    assert l0 > 2 * 2
    assert float(re.search(rf"{named}.*other rows L0 is (\S+),", warning)[1]) == pytest.approx(l0, rel=0.15)
    pipeline = array_bench.pipeline()
    for key, name in (("memmaps/rows/x", "rows_differ"), ("saes/s", "l0_near_k")):
        (check,) = (check for check in pipeline.graph[key].checks() if check.name == name)
        assert not check.judge(pipeline.store.require(key).manifest)[0]


@pytest.mark.parametrize("change", ["setting", "data", "damage"])
def test_old_state_is_never_resumed(array_bench, monkeypatch, change):
    array_bench.settings["saes"]["s"]["checkpoint_every"] = 25
    interrupt(array_bench, monkeypatch)
    if change == "setting":
        array_bench.settings["saes"]["s"]["lr"] = 0.001
    elif change == "data":
        np.save(array_bench.root / "rows.npy", tiny.planted_rows(8192, seed=1)[0])
    else:
        for state in array_bench.store.glob(".work/**/state.safetensors"):
            state.write_bytes(state.read_bytes()[:-1] + b"\x7f")
    array_bench.build("saes")
    assert array_bench.manifest("saes/s")["work"]["reused"] == 0


def test_the_seed_decides_the_bytes(array_bench):
    array_bench.build("saes")
    first = checkpoint_bytes(array_bench)
    assert array_bench.manifest("saes/s")["warnings"] == array_bench.manifest("memmaps/rows/x")["warnings"] == []
    array_bench.settings["saes"]["s"]["seed"] = 1
    array_bench.build("saes")
    assert checkpoint_bytes(array_bench)[1] != first[1]
    array_bench.settings["saes"]["s"] |= {"seed": 0, "checkpoint_every": 7}
    array_bench.build("saes")
    assert checkpoint_bytes(array_bench) == first


def test_checkpoints_metrics_and_events(array_bench):
    array_bench.settings["saes"]["s"] |= {"checkpoint_every": 25, "architecture": "batchtopk", "tensorboard": True}
    seen = []
    array_bench.build("saes", Runtime(observe=seen.append))
    folder, val = array_bench.store / "saes/s", open_activations(array_bench.store / "memmaps/rows/x", "val")[:]
    steps = [load_sae(path) for path in sorted((folder / "checkpoints").iterdir())]
    assert [sae.metadata["step"] for sae in steps] == [50, 75, 100]
    assert 1 > fvu(steps[0], val) > fvu(steps[-1], val)
    assert array_bench.manifest("saes/s")["details"]["metrics"]["fvu"] == pytest.approx(
        fvu(load_sae(folder), val), 1e-4
    )
    history = read_history(folder)
    assert history[-1].keys() == {"step", "rows", "loss", "fvu", "l0", "dead_fraction", "lr", "rows_per_second"}
    assert (seen[0], seen[-1]) == (history[0], history[-1])
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("fvu")
    assert [event.value for event in events] == pytest.approx([point["fvu"] for point in history])


def test_a_diverged_run_names_the_cause_and_publishes_nothing(array_bench):
    array_bench.build("saes")
    good = checkpoint_bytes(array_bench)
    array_bench.settings["saes"]["s"]["lr"] = 1e30
    with pytest.raises(TrainingError, match=r"non-finite.*`lr: 1e\+30` is too high"):
        array_bench.build("saes")
    assert checkpoint_bytes(array_bench) == good


@pytest.mark.parametrize("rows", [1, 3 * 128])
def test_the_shortest_runs_finish(array_bench, rows):
    array_bench.settings["saes"]["s"] = {"data": "rows/x", "rows": rows, "batch_size": 128, "k": 4}
    array_bench.build("saes")
    assert load_sae(array_bench.store / "saes/s").latents == 8 * tiny.WIDTH


def test_k_above_the_default_latents_is_refused(array_bench):
    array_bench.settings["saes"]["s"] = {"data": "rows/x", "k": 1000}
    with pytest.raises(ConfigError, match=r"saes\.s: `k` is 1000.*256 latents"):
        array_bench.build("saes")


def test_a_users_architecture_trains_loads_and_is_fingerprinted(array_bench):
    (array_bench.root / "my_saes.py").write_text(OWN_ARCHITECTURE)
    array_bench.settings["saes"]["s"]["architecture"] = "my_saes:Mine"
    array_bench.build("saes")
    sae = load_sae(array_bench.store / "saes/s")
    assert (type(sae).__name__, sae.gain.item() != 1) == ("Mine", True)
    assert fvu(sae, open_activations(array_bench.store / "memmaps/rows/x", "val")[:]) < 0.4
    assert array_bench.build("saes") == []
    (array_bench.root / "my_saes.py").write_text(OWN_ARCHITECTURE.replace("self.gain * pre", "self.gain * pre.relu()"))
    with pytest.warns(UserWarning, match="my_saes:Mine has been edited since"):
        load_sae(array_bench.store / "saes/s")
    with pytest.raises(StoreError, match="saes/s is out of date, since my_saes:Mine has changed"):
        array_bench.materialize("evals/s")
    assert array_bench.build("saes") == ["saes/s"]
    with warnings.catch_warnings(action="error"):
        load_sae(array_bench.store / "saes/s")


@pytest.mark.parametrize(
    ("base", "body", "message"),
    [
        (
            "Sae",
            "def activate(self, pre): return pre.topk(self.k).values",
            r"activate returned torch.float32 \[128, 3\]",
        ),
        ("Sae", "def activate(self, pre): pre.relu()", "activate returned NoneType"),
        ("Sae", "activate = decode = lambda self, pre: pre", "overrides decode, which training does not call"),
        ("Sae", "activate = encode = lambda self, pre: pre", "overrides encode"),
        ("TopK", "def activate(self, pre): return pre", "which TopK does not train with"),
    ],
)
def test_a_class_that_would_train_as_one_thing_and_run_as_another_is_refused(array_bench, base, body, message):
    code = f"from sae_pipeline.dictionary.architectures.topk import Sae, TopK\nclass Mine({base}):\n    {body}\n"
    (array_bench.root / "my_saes.py").write_text(code)
    array_bench.settings["saes"]["s"]["architecture"] = "my_saes:Mine"
    with pytest.raises(ConfigError, match=message):
        array_bench.build("saes")


def test_a_class_edited_during_the_wait_for_a_device_is_not_trained_under_its_old_hash(array_bench):
    (code := array_bench.root / "my_saes.py").write_text(OWN_ARCHITECTURE)
    array_bench.settings["saes"]["s"]["architecture"] = "my_saes:Mine"
    with pytest.raises(DataError, match="my_saes:Mine changed after its step began"):
        array_bench.build("saes", after_waiting(lambda: code.write_text(OWN_ARCHITECTURE + "# edited")))
    assert not (array_bench.store / "saes/s").exists()


def test_a_checkpoint_records_where_its_rows_came_from(text_bench, gpt2):
    text_bench.build("saes")
    metadata = json.loads((text_bench.store / "saes/s/cfg.json").read_text())["metadata"]
    assert (metadata["model_name"], metadata["hook_name"], metadata["context_size"]) == (
        str(gpt2),
        "blocks.1.hook_resid_post",
        32,
    )
    source = metadata["sae_pipeline"]["sources"]["lm/resid"]
    assert source["identity"] == text_bench.manifest("shards/lm")["inputs"]["model"]
    assert (source["policy"]["keep"], source["policy"]["positions"]) == ([], "tokens")
    assert metadata["sae_pipeline"]["data"] == {"lm/resid": text_bench.manifest("memmaps/lm/resid")["parts"]["train"]}


def test_new_held_out_rows_keep_the_weights(text_bench):
    tiny.write_texts(text_bench.root / "val", [100])
    text_bench.settings["datasets"]["text"]["val_path"] = "val"
    text_bench.build("saes")
    before, weights = text_bench.manifest("saes/s"), load_sae(text_bench.store / "saes/s").W_dec
    tiny.write_texts(text_bench.root / "val", [101])
    assert "saes/s" in text_bench.build("saes")
    after = text_bench.manifest("saes/s")
    assert after["work"]["computed"] == 0
    assert after["details"]["metrics"]["rows"] > before["details"]["metrics"]["rows"]
    assert torch.equal(load_sae(text_bench.store / "saes/s").W_dec, weights)


@pytest.mark.parametrize(("rows", "advised"), [(1000, False), (6000, True)])
def test_a_high_l0_on_repeated_data_asks_for_more(array_bench, rows, advised):
    (check,) = (each for each in array_bench.pipeline().graph["saes/s"].checks() if each.name == "l0_near_k")
    details = {"metrics": {"l0": 36.0}, "training": {"rows": rows, "latents": 64, "steps": 10}}
    passed, said = check.judge(SimpleNamespace(details=details, config={"k": 32}, counts={"train": 1000, "val": 50}))
    assert not passed
    assert ("saw each training row 6 times" in said and "add data" in said) == advised
