import logging
import threading
from contextlib import nullcontext

import pytest
import torch

from sae_pipeline import build
from sae_pipeline.engine.pipeline import devices
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.errors import DeviceError
from sae_pipeline_tests.orchestration.projects import with_arrays


class Log(logging.Logger):
    def __init__(self):
        super().__init__("test")
        self.lines, self.waiting = [], threading.Event()

    def info(self, line):
        self.lines.append(line)
        if line.startswith("Waiting"):
            self.waiting.set()


@pytest.fixture
def two_gpus(monkeypatch, tmp_path):
    monkeypatch.setenv("SAE_DEVICE_LOCKS", str(tmp_path / "locks"))
    monkeypatch.setattr(devices, "candidates", lambda device: {"cuda:0": "first", "cuda:1": "second"})


def test_two_steps_get_different_gpus_and_a_third_waits(two_gpus, tmp_path):
    log, taken = Log(), []

    def third():
        with devices.lease("auto", 1, tmp_path / "another store", log) as found:
            taken.extend(found)

    waiter = threading.Thread(target=third, daemon=True)
    with devices.lease("auto", 1, tmp_path, log) as first:
        with devices.lease("auto", 1, tmp_path, log) as second:
            waiter.start()
            assert log.waiting.wait(60)
            assert (first, second, taken) == (["cuda:0"], ["cuda:1"], [])
        waiter.join(60)
    assert taken == ["cuda:1"]
    assert log.lines[0] == "Using cuda:0 (device: auto)"


def test_a_failed_step_frees_its_gpus(two_gpus, tmp_path):
    with pytest.raises(KeyError), devices.lease("cuda", 2, tmp_path, Log()):
        raise KeyError
    with devices.lease("cuda", 0, tmp_path, Log()) as found:
        assert found == ["cuda:0", "cuda:1"]


def test_asking_for_more_gpus_than_there_are_is_an_error(two_gpus, tmp_path):
    with pytest.raises(DeviceError, match="`devices: 3`"), devices.lease("auto", 3, tmp_path, Log()):
        pass


@pytest.mark.parametrize(("mps", "expected"), [(True, "mps"), (False, "cpu")])
def test_auto_falls_back_to_mps_and_then_the_cpu(monkeypatch, mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert list(devices.candidates("auto")) == [expected]
    assert list(devices.candidates("cpu")) == ["cpu"]


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "mps", "gpu"])
def test_a_device_that_is_not_there_is_an_error(bench, monkeypatch, device):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(DeviceError, match=f"{device}.*auto"):
        build(with_arrays(bench).file, device=device)
    assert not (bench.store / "saes/s").exists()


def test_training_keeps_its_device_until_it_is_measured(bench):
    asked = []
    with_arrays(bench).build("saes", Runtime(lease=lambda count: asked.append(count) or nullcontext(["cpu"])))
    assert asked == [1]
