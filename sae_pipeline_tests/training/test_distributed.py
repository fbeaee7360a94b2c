"""Two ranks under torchrun, with gloo."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

from sae_pipeline import load_sae
from sae_pipeline.dictionary.training.build import SaeBuild
from sae_pipeline.dictionary.training.history import read_history
from sae_pipeline.engine.runtime import Runtime
from testbed import tiny

pytestmark = pytest.mark.slow


def ranks_of(bench):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if str(bench.store) in " ".join(each.info["cmdline"] or [])]


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_same_training(bench, first, second):
    alone, together = (load_sae(bench.store / f"saes/{name}") for name in (first, second))
    torch.testing.assert_close(together.state_dict(), alone.state_dict(), rtol=1e-3, atol=1e-3)
    alone, together = (read_history(bench.store / f"saes/{name}") for name in (first, second))
    for key in ("loss", "l0", "dead_fraction"):
        assert [point[key] for point in together] == pytest.approx([point[key] for point in alone], rel=1e-3)
    return alone


def test_two_ranks_match_one_process_for_20_steps(array_bench):
    settings = array_bench.settings["saes"]["s"]
    settings |= {"architecture": "batchtopk", "latents": 256, "rows": 20 * 128, "dead_window": 256}
    array_bench.settings["saes"]["two"] = settings | {"devices": 2}
    array_bench.build("saes")
    assert max(point["dead_fraction"] for point in assert_same_training(array_bench, "s", "two")) > 0


def test_cancel_and_kill_leave_no_rank_and_resume_to_the_same_fvu(array_bench):
    settings = array_bench.settings["saes"]["s"]
    settings |= {"rows": 1000 * 128, "checkpoint_every": 20, "devices": 2}
    # With as few features as latents, FVU would jump with each one that rounding happens to lose.
    np.save(array_bench.root / "rows.npy", tiny.planted_rows(65536, features=512, active=8)[0])

    def cancel(point):
        if list(array_bench.store.glob(".work/saes/s/*/checkpoints/step-*")):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        array_bench.build("saes", Runtime(observe=cancel))
    assert not ranks_of(array_bench)

    saved = set(array_bench.store.glob(".work/saes/s/*/checkpoints/step-*"))
    code = "import sys; from sae_pipeline import build; build(sys.argv[1], 'saes/s')"
    with subprocess.Popen([sys.executable, "-c", code, array_bench.file]) as step:
        wait_until(lambda: set(array_bench.store.glob(".work/saes/s/*/checkpoints/step-*")) - saved)
        step.kill()
    wait_until(lambda: not ranks_of(array_bench))

    array_bench.settings["saes"]["one"] = settings | {"devices": 1}
    array_bench.build("saes")
    two, one = (array_bench.manifest(f"saes/{name}") for name in ("s", "one"))
    assert two["work"]["reused"] > 0
    assert two["details"]["metrics"]["fvu"] == pytest.approx(one["details"]["metrics"]["fvu"], rel=0.01)


def test_a_cancel_makes_the_ranks_write_a_checkpoint(array_bench, caplog):
    array_bench.settings["saes"]["s"] |= {"rows": 10**6 * 128, "devices": 2}

    def cancel(point):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), caplog.at_level("INFO", "sae_pipeline"):
        array_bench.build("saes", Runtime(observe=cancel))
    (saved,) = array_bench.store.glob(".work/saes/s/*/checkpoints/step-*")
    assert f"wrote a checkpoint at step {load_sae(saved).metadata['step']:,} of" in caplog.text
    assert not ranks_of(array_bench)


def test_a_second_node_joins(array_bench, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = array_bench.settings["saes"]["s"]
    settings["rows"] = 20 * 128
    array_bench.settings["saes"]["two"] = settings | {"cluster": {"nodes": 2, "rendezvous": f"127.0.0.1:{port}"}}
    array_bench.write()
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    command = [os.path.join(os.path.dirname(sys.executable), "sae-pipeline"), "join", "two", "--node", "1"]
    with subprocess.Popen([*command, "--project", array_bench.file]) as node:
        try:
            array_bench.build("saes")
            assert node.wait(120) == 0
        finally:
            node.kill()
    assert_same_training(array_bench, "s", "two")


def test_two_ranks_take_a_skips_gradient_from_the_same_rows(array_bench):
    np.save(array_bench.root / "y.npy", np.tanh(np.load(array_bench.root / "rows.npy"))[:, :20])
    array_bench.settings["activations"]["rows"]["arrays"]["y"] = "y.npy"
    settings = array_bench.settings["saes"]["s"]
    settings |= {"target": "rows/y", "skip": True, "batch_size": 4096, "rows": 10 * 4096}
    array_bench.settings["saes"]["two"] = settings | {"devices": 2}
    array_bench.build("saes")
    assert_same_training(array_bench, "s", "two")


def test_a_split_dictionary_resumes_on_other_numbers_of_ranks(array_bench, monkeypatch):
    bench = array_bench
    np.save(bench.root / "rows.npy", tiny.planted_rows(8192, features=512, active=8)[0])
    settings = bench.settings["saes"]["s"]
    settings |= {"architecture": "matryoshka", "latents": 250, "rows": 50 * 128, "dead_window": 256}
    bench.build("saes")
    whole = load_sae(bench.store / "saes/s").state_dict()
    shutil.rmtree(bench.store)

    def unpublished(self):
        raise OSError("no space")

    # Each run goes to the end. The next finds only the checkpoint that this one wrote last.
    monkeypatch.setattr(SaeBuild, "fill_draft", unpublished)
    saved_at = 0
    for devices, every in ((1, 26), (4, 32), (2, 40), (1, 45)):
        settings |= {"devices": devices, "split": "latents", "checkpoint_every": every}
        with pytest.raises(OSError, match="no space"):
            bench.build("saes")
        (folder,) = bench.store.glob(".work/saes/s/run-*")
        assert json.loads((folder / "summary.json").read_text())["resumed_from_step"] == saved_at
        torch.testing.assert_close(load_sae(folder / "final").state_dict(), whole, rtol=1e-3, atol=1e-3)
        last = folder / f"checkpoints/step-{every:09d}"
        assert len(list(last.glob("state*.safetensors"))) == devices
        assert {file.suffix for file in last.iterdir()} == {".json", ".safetensors"}
        assert load_sae(last).latents == 250
        shutil.rmtree(folder / "final")
        saved_at = every
