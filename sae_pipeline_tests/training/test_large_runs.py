"""What only large runs and other machines meet."""

import tracemalloc
from dataclasses import replace
from logging import getLogger
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import save

from sae_pipeline.config.activations import HarvestedSet
from sae_pipeline.dictionary.formats import tensor_files
from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.engine import limits
from sae_pipeline.engine.pipeline import devices
from sae_pipeline.engine.runtime import Runtime
from sae_pipeline.models.adapter import ModelSpec
from testbed import tiny, trainers


def test_tensors_are_written_in_blocks_as_the_library_writes_them(tmp_path, monkeypatch):
    tensors = {"turned": torch.randn(300, 1000).T, "flags": torch.rand(3) > 0.5, "one": torch.tensor(2.0)}
    tensors |= {"counts": torch.arange(5), "none": torch.zeros(0, 2), "low": torch.randn(3).bfloat16()}
    monkeypatch.setattr(tensor_files, "_BLOCK_BYTES", 50_000)
    tracemalloc.start()
    with torch.profiler.profile(profile_memory=True) as profile:
        tensor_files.write_tensors(tmp_path / "a", tensors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in profile.events())) < tensors["turned"].nbytes / 2
    assert (tmp_path / "a").read_bytes() == save({name: tensor.contiguous() for name, tensor in tensors.items()})


def test_ranks_take_their_start_from_the_first(monkeypatch):
    monkeypatch.setattr(Ranks, "from_first", lambda self, tensor: tensor.fill_(7))
    trainer = trainers.make_trainer(torch.from_numpy(tiny.planted_rows(512)[0]))
    shared = (
        *trainer.sae.state_dict().values(),
        trainer.batches.normalizer.origin,
        trainer.batches.normalizer.preconditioner,
    )
    assert all((tensor == 7).all() for tensor in shared)


@pytest.mark.parametrize(
    ("name", "text", "limit"),
    [
        ("memory.max", "1000\n", 1000),
        ("memory.max", "max\n", None),
        ("memory/memory.limit_in_bytes", "2000\n", 2000),
        ("memory/memory.limit_in_bytes", "9223372036854771712\n", None),
    ],
)
def test_a_containers_memory_limit(tmp_path, monkeypatch, name, text, limit):
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(text)
    monkeypatch.setattr(limits, "_CGROUP", tmp_path)
    assert limits.host_memory() == (limit or psutil.virtual_memory().total)


def test_a_gpu_that_torch_cannot_use_is_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "_NVIDIA_DEVICES", tmp_path)
    for device, name, warned in (("auto", "null", False), ("cpu", "nvidia0", False), ("auto", "nvidia0", True)):
        (tmp_path / name).touch()
        with devices.lease(device, 1, tmp_path, getLogger("test")):
            assert ("Update the driver" in caplog.text) == warned


@pytest.mark.parametrize(
    ("keys", "count", "expected"),
    [
        ({"device_map": "auto", "devices": 2}, 2, ("auto", {2: 9, 5: 9, "cpu": 9})),
        ({"device_map": "auto", "max_memory": {0: "1GB", "1": 7, "cpu": 8}}, 2, ("auto", {2: "1GB", 5: 7, "cpu": 8})),
        ({"device_map": {"a": 1, "b": "cuda:0", "c": "disk"}}, 2, ({"a": 5, "b": 2, "c": "disk"}, None)),
        ({"device_map": "auto"}, 0, ("auto", {2: 9, 5: 9, "cpu": 9})),
    ],
)
def test_device_map_stays_within_the_lease(monkeypatch, keys, count, expected):
    monkeypatch.setattr("sae_pipeline.models.adapter.device_memory", lambda device: 9)
    spec = ModelSpec(HarvestedSet(dataset="d", model="m", sites={"a": "a"}, **keys), "", Path(), "", "text", {})
    assert spec.config.leased_devices == count
    assert tuple(replace(spec, leased=("cuda:2", "cuda:5")).placement().values()) == expected


def test_steps_that_load_a_spread_model_ask_for_all_its_devices(text_bench):
    text_bench.settings["activations"]["lm"] |= {"device_map": "auto", "devices": 4, "cache": False}
    graph = text_bench.pipeline().graph
    assert [graph[key].devices for key in ("shards/lm", "saes/s", "evals/s")] == [4, 4, 4]


@pytest.mark.slow
def test_weights_and_biases_offline(text_bench, monkeypatch):
    import wandb

    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(text_bench.root / "home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    text_bench.settings["activations"]["lm"]["cache"] = False
    text_bench.settings["saes"]["s"] |= {"wandb": "lab/features", "sweep": {"k": [3, 5]}}
    text_bench.build("saes")
    wandb.teardown()
    runs = [path.read_bytes() for path in text_bench.root.glob("wandb/offline-run-*/*.wandb")]
    assert sorted((b"s__k3" in run, b"s__k5" in run) for run in runs) == [(False, True), (True, False)]
    assert all(run.count(b"dead_fraction") >= 10 and b"features" in run for run in runs)
    text_bench.materialize("saes/s__k3", Runtime(force=True))
    wandb.teardown()
    assert len({path.name for path in text_bench.root.glob("wandb/offline-run-*/*.wandb")}) == 3
