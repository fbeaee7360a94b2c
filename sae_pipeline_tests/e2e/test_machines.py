"""Builds on separate hosts, which share only the project's folder and a network."""

import copy
import re
import shutil
import time
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest
import torch

from sae_pipeline import load_sae, open_activations
from sae_pipeline.dictionary.training.history import read_history
from sae_pipeline_tests.e2e.processes import BIN, PATIENCE, run, serving, wait_for
from testbed import hosts, tiny
from testbed.workbench import Workbench

pytestmark = pytest.mark.slow
CLUSTER = {"nodes": 2, "rendezvous": "eth0:29400"}


@pytest.fixture
def machines():
    if not hosts.can_be_made():
        pytest.skip("needs root, iproute2 and network namespaces")
    with hosts.hosts(2) as made:
        yield made


def there(host, bench, *arguments):
    return host.command(BIN / "sae-pipeline", *arguments, "--project", bench.file)


@contextmanager
def joined(machines, bench):
    bench.write()
    with ExitStack() as stack:
        for node, host in enumerate(machines[1:], 1):
            stack.enter_context(serving(there(host, bench, "join", "--node", node), bench.root / f"{host.name}.log"))
        yield


def built_alone(bench, until):
    """The same project on one device."""
    alone = Workbench(bench.root.with_name("alone"))
    shutil.copytree(bench.root, alone.root, ignore=shutil.ignore_patterns("artifacts"), dirs_exist_ok=True)
    alone.settings = copy.deepcopy(bench.settings)
    for section in (*alone.settings["activations"].values(), *alone.settings["saes"].values()):
        for key in ("cluster", "devices", "split"):
            section.pop(key, None)
    alone.build(until)
    return alone


def assert_same_sae(first, second, name, tolerance):
    weights = (load_sae(bench.store / "saes" / name).state_dict() for bench in (first, second))
    torch.testing.assert_close(*weights, rtol=tolerance, atol=tolerance)


def ranks_on(host):
    found = map(psutil.Process, host.processes())
    return [each for each in found if "LOCAL_RANK" in each.environ()]


def test_a_killed_rank_and_a_cut_link_are_named_and_cost_nothing(array_bench, machines):
    bench = array_bench
    first, second = machines
    np.save(bench.root / "rows.npy", tiny.planted_rows(8192, features=512, active=8)[0])
    settings = {"architecture": "matryoshka", "latents": 250, "rows": 128 * 300, "checkpoint_every": 40}
    bench.settings["saes"]["s"] |= settings | {"split": "latents", "cluster": CLUSTER}
    build = there(first, bench, "build", "--select", "*saes/s")

    def checkpoints():
        return set(bench.store.glob(".work/saes/s/*/checkpoints/step-*"))

    def stopped_by(fault):
        saved = checkpoints()
        with serving(build, bench.root / "build.log") as step:
            wait_for(lambda: checkpoints() - saved, lambda _: time.sleep(0.02))
            assert first.listening() | second.listening() <= {first.address, second.address, "127.0.0.1"}
            fault()
            began = time.monotonic()
            assert step.wait(PATIENCE) == 1
            wait_for(lambda: not ranks_on(first) and not ranks_on(second))
            assert time.monotonic() - began < 60  # as the docs say
        return (bench.root / "build.log").read_text()

    with joined(machines, bench):
        assert "host1 (rank 1) stopped answering host0" in stopped_by(lambda: ranks_on(second)[0].kill())
        assert "host1 (rank 1) stopped answering host0" in stopped_by(lambda: second.set_link("down"))
        second.set_link("up")
        assert "Resuming from the checkpoint" in run(build)
        resumed = load_sae(bench.store / "saes/s").state_dict()
        assert "Resuming" not in run(there(first, bench, "build", "--select", "saes/s", "--force"))
    torch.testing.assert_close(resumed, load_sae(bench.store / "saes/s").state_dict(), rtol=0, atol=0)


def test_four_ranks_on_two_hosts_stream_for_split_and_whole_dictionaries(text_bench, machines):
    bench = text_bench
    sites = {"resid": "transformer.h.*", "into": {"module": "transformer.h.*.mlp", "signal": "input"}}
    streamed = {"cache": False, "sample_rows": 1024, "round_rows": 2048, "precision": "float32", "dtype": "float32"}
    streamed |= {"layers": [0, 1], "sites": sites | {"out": "transformer.h.*.mlp"}, "batch_size": 4}
    bench.settings["activations"]["lm"] |= streamed | {"devices": 2, "cluster": CLUSTER}
    small = {"latents": 62, "k": 4, "rows": 50 * 128, "batch_size": 128}
    bench.settings["saes"] = {
        "whole": small | {"data": "lm/resid_0"},
        "split": small | {"data": "lm/resid_1", "split": "latents"},
        "clt": small | {"data": "lm/into", "target": "lm/out", "cross_layer": True, "split": "latents"},
    }
    with joined(machines, bench):
        said = run(there(machines[0], bench, "build", "--select", "*saes/whole,*saes/split,*saes/clt"))
    assert said.count("split over 4 devices") == 2
    assert "Loading" in (bench.root / "host1.log").read_text()
    alone = built_alone(bench, "saes")
    for name in bench.settings["saes"]:
        assert_same_sae(bench, alone, name, 1e-3)
        assert read_history(bench.store / "saes" / name)[-1]["step"] == 50


def test_a_harvest_in_parts_gives_one_machines_rows_and_survives_a_lost_worker(text_bench, machines):
    bench = text_bench
    tiny.write_texts(bench.root / "text", range(12, 150))
    bench.settings["segment_mb"] = 0.2
    bench.settings["activations"]["lm"] |= {"cluster": {"nodes": 2}, "keep_shards": False, "batch_size": 1}
    bench.build("datasets")
    log = bench.root / "host1.log"
    with serving(there(machines[1], bench, "join", "--node", 1), log) as helper:
        wait_for(lambda: "Waiting for" in log.read_text())
        with serving(
            there(machines[0], bench, "build", "--select", "memmaps/lm/resid"), bench.root / "build.log"
        ) as step:
            wait_for(
                lambda: any(each.path.endswith("/npy") for each in helper.open_files()), lambda _: time.sleep(0.01)
            )
            helper.kill()
            assert step.wait(PATIENCE) == 0
    assert re.search("Building part 2 of 2 of shards/lm", log.read_text())
    alone = built_alone(bench, "memmaps")
    for split in ("train", "val"):
        assert torch.equal(*(open_activations(each.store / "memmaps/lm/resid", split)[:] for each in (bench, alone)))
    assert not [path for path in (bench.store / ".work").rglob("*") if path.is_file()]


def test_a_step_on_loopback_tells_another_machine_what_to_set(array_bench, machines):
    array_bench.settings["saes"]["s"]["cluster"] = {"nodes": 2}
    array_bench.write()
    with serving(there(machines[0], array_bench, "build"), array_bench.root / "build.log"):
        said = run(there(machines[1], array_bench, "join", "s", "--node", 1), succeeds=False)
        assert machines[0].listening() == {"127.0.0.1"}
    assert "listens at 127.0.0.1 on host0, which no other machine can reach. Set `cluster.rendezvous`" in said
