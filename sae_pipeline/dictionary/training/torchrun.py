"""This machine's ranks, which torchrun starts."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from logging import Logger
from pathlib import Path
from typing import TextIO

import psutil

from sae_pipeline.dictionary.training.rendezvous import serve_store
from sae_pipeline.dictionary.training.worker import DEVICES_VARIABLE, NODE_VARIABLE, OWNER_VARIABLE
from sae_pipeline.engine.cluster.addresses import LOOPBACK, interface_towards
from sae_pipeline.engine.limits import available_cores


class LocalRanks:
    def __init__(self, process: "subprocess.Popen[bytes]", lines: TextIO, errors: Path, log: Logger) -> None:
        self._process = process
        self._lines = lines
        self._errors = errors
        self._log = log
        self._asked: set[psutil.Process] = set()

    def wait(self, seconds: float | None) -> int | None:
        """Passes their log on. Returns torchrun's exit code, or None while it runs."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        for line in self._lines.readlines():
            self._log.info(line.rstrip())
        return self._process.returncode

    def ask_to_stop(self) -> None:
        """The ranks then write a checkpoint. Each is asked once, so call it again for those that had not started."""
        with suppress(psutil.NoSuchProcess):
            for rank in set(psutil.Process(self._process.pid).children()) - self._asked:
                self._asked.add(rank)
                rank.terminate()

    def failure(self) -> str:
        ending = self._errors.read_text()[-4000:]
        return f"A rank on {socket.gethostname()} failed. torchrun's output ends with:\n{ending}"


@contextmanager
def local_ranks(call: Path, node: int, devices: list[str], rendezvous_host: str, log: Logger) -> Iterator[LocalRanks]:
    """The ranks meet at the address in the call. torchrun gets a store on loopback, or it would open one to all."""
    own_store = serve_store(LOOPBACK)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(devices)}"]
    command += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{own_store.port}", "--rdzv-conf=is_host=0"]
    command += ["--local-addr=127.0.0.1", "-m", "sae_pipeline.dictionary.training.worker", str(call)]
    environment = _environment(node, devices, rendezvous_host)
    with tempfile.TemporaryDirectory() as scratch:
        output = Path(scratch, "output")
        errors = Path(scratch, "errors")
        with output.open("w") as out, errors.open("w") as err:
            # torchrun kills its ranks at a second signal, or if a checkpoint takes long. So it gets none: not a
            # terminal's Ctrl-C, and not the SIGTERM that Slurm sends to every process. The ranks unblock that again.
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
                preexec_fn=partial(signal.pthread_sigmask, signal.SIG_BLOCK, [signal.SIGTERM]),
            )
        with output.open() as lines:
            ranks = LocalRanks(process, lines, errors, log)
            try:
                yield ranks
            finally:
                if ranks.wait(2) is None:
                    process.kill()  # the ranks leave with it
                    ranks.wait(None)


def _environment(node: int, devices: list[str], rendezvous_host: str) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(available_cores() // len(devices), 1))}
    interface = interface_towards(rendezvous_host)
    if interface:
        defaults |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    own = {DEVICES_VARIABLE: ",".join(devices), OWNER_VARIABLE: str(os.getpid()), NODE_VARIABLE: str(node)}
    return defaults | dict(os.environ) | own | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
