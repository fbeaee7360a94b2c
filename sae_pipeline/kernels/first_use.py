"""The CPU kernels compile once per installation: behind a harvest if there is one, and else with a notice."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from logging import Logger
from pathlib import Path

import torch

from sae_pipeline.engine.hardware import has_native_bfloat16
from sae_pipeline.kernels.choice import backend_for, screened
from sae_pipeline.kernels.pattern import AdamState, AdamStep, Gradient, Outer


def _cache_folder() -> str | None:
    from sae_pipeline.kernels.cpu import sums

    folder: str | None = sums.adam.stats.cache_path
    return folder


def _are_lacking(device: str) -> bool:
    """Adam's kernel is the last that a step needs."""
    if device != "cpu" or backend_for(torch.device(device)).name != "numba":
        return False
    from sae_pipeline.kernels.cpu import sums

    folder = _cache_folder()
    cached = Path(folder).glob("sums.adam-*.nbi") if folder else ()
    return not any(each.stat().st_mtime >= Path(sums.__file__).stat().st_mtime for each in cached)


def announce(device: str, log: Logger) -> None:
    if _are_lacking(device):
        log.info("Compiling the CPU kernels, which takes up to half a minute, once for this installation")


@contextmanager
def compiling_meanwhile(device: str) -> Iterator[None]:
    """In a process of its own, which ends with the block. Each kernel that it has finished by then is kept."""
    if not (_are_lacking(device) and _cache_folder()):
        yield
        return
    quiet = subprocess.DEVNULL
    command = [sys.executable, "-P", "-m", __name__]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    with subprocess.Popen(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet) as process:
        try:
            yield
        finally:
            process.kill()


def _use_each() -> None:
    backend = backend_for(torch.device("cpu"))
    weight = torch.ones(64, 8)
    bias = torch.zeros(64)
    pattern, values = backend.top_k(weight, weight, bias, 1)
    backend.decode(pattern, values, weight)
    low = weight.bfloat16() if has_native_bfloat16("cpu") else None
    working = weight if low is None else low
    for selector, given in ((backend, working), (screened() or backend, weight)):
        selector.top_k(given, given, bias, 1)
        selector.batch_top_k(given, given, bias, 64)
    backend.residuals(pattern, values, working, bias[:8], weight)
    state = AdamState(weight, weight.clone(), weight.clone(), low, True)
    backend.adam(state, Gradient(Outer(pattern, values, working)), torch.tensor(AdamStep(0.1, 0.9, 0.99, 1e-8)))


if __name__ == "__main__":
    _use_each()
