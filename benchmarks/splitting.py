"""A dictionary that is split by latents: each rank's memory, the bytes that it sends, and the time of a step.

Each rank is a host of its own, in a network namespace, so this needs Linux and root. The bytes are counted by the
system at the host's network interface.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
from torch import distributed

from sae_pipeline.dictionary.ranks import Ranks
from sae_pipeline.dictionary.training import checkpoints
from sae_pipeline.dictionary.training.rendezvous import connect, serve_store
from sae_pipeline.dictionary.wiring import Wiring
from testbed import hosts, trainers

WIDTH = 256
BATCH_SIZE = 256
K = 32
LAYERS = 4
STEPS = 8
_PORT = 29400


class PeakMemory:
    """Of what the system cannot take back. Mapped files do not count, as the cache of a written file does not."""

    def __init__(self) -> None:
        self._samples: list[int] = []
        threading.Thread(target=self._watch, daemon=True).start()

    @staticmethod
    def now() -> int:
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) * 1024

    def _watch(self) -> None:
        while True:
            self._samples.append(self.now())
            time.sleep(0.002)

    def take(self) -> int:
        """The peak since the last call."""
        peak = max([*self._samples, self.now()])
        self._samples.clear()
        return peak


def _bytes_sent() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def _measure(kind: str, latents: int, ranks: Ranks, folder: Path, memory: PeakMemory) -> dict[str, float]:
    wiring = Wiring.cross_layer(LAYERS, WIDTH) if kind == "cross-layer" else Wiring.sae(WIDTH)
    rows = torch.randn((2048, sum(wiring.widths)), generator=torch.Generator().manual_seed(0))
    settings = {"latents": latents, "k": K, "precision": "float32", "dead_window": 1 << 40}
    settings["architecture"] = "batchtopk" if kind == "cross-layer" else kind
    idle = memory.now()
    memory.take()
    trainer = trainers.make_trainer(rows, 1000, BATCH_SIZE, wiring=wiring, holders=ranks, **settings)
    found: dict[str, float] = {"starting": memory.take() - idle}
    trainers.run(trainer, rows, 5)
    sent, began = _bytes_sent(), time.perf_counter()
    trainers.run(trainer, rows, STEPS)
    found |= {"sent": (_bytes_sent() - sent) / STEPS, "ms": 1000 * (time.perf_counter() - began) / STEPS}
    found["training"] = memory.take() - idle
    checkpoints.save_step(trainer, trainer.export(folder), folder, keep=1)
    found["saving"] = memory.take() - idle
    state = sum(tensor.nbytes for tensor in trainer.state().tensors.values())
    return found | {"whole": sum(ranks.gather_objects(state))}


def _rank(number: int, count: int, first_address: str, folder: Path, cases: list[tuple[str, int]]) -> None:
    store = connect(first_address, _PORT) if number else serve_store(f"{first_address}:{_PORT}")
    distributed.init_process_group("gloo", store=store, rank=number, world_size=count)
    ranks = Ranks(number, count)
    memory = PeakMemory()
    _measure("matryoshka", 1024, ranks, folder, memory)  # this loads the libraries and the kernels
    for kind, latents in cases:
        everyone = ranks.gather_objects(_measure(kind, latents, ranks, folder, memory))
        most = {key: max(own[key] for own in everyone) for key in everyone[0]}
        shares = [f"{most[key] / most['whole']:.3f}" for key in ("starting", "training", "saving")]
        cells = [kind, f"{latents:,}", str(count), f"{most['whole'] / 1e6:,.0f}", *shares]
        if number == 0:
            print("|", " | ".join(cells), f"| {most['sent'] / 1e3:,.0f} | {most['ms']:.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rank", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    cases = [(kind, latents) for kind in ("topk", "matryoshka") for latents in (16384, 524288)]
    cases += [("cross-layer", 4096), ("cross-layer", 65536)]
    if flags.rank:
        number, address, folder = json.loads(flags.rank)
        return _rank(number, flags.ranks, address, Path(folder), cases)
    print("| Dictionary | Latents | Ranks | State, MB | Starting | Training | Saving | kB sent a step | ms a step |")
    print("|---" * 9 + "|", flush=True)
    # Or the C library would keep what is freed, and hide it from the next measurement.
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "eth0",
        "OMP_NUM_THREADS": "1",
        "MALLOC_MMAP_THRESHOLD_": "262144",
    }
    with hosts.hosts(flags.ranks) as machines, tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.splitting", "--ranks", flags.ranks, "--rank"]
        processes = [
            subprocess.Popen(host.command(*command, json.dumps([n, machines[0].address, folder])), env=environment)
            for n, host in enumerate(machines)
        ]
        sys.exit(max(process.wait() for process in processes))


if __name__ == "__main__":
    main()
