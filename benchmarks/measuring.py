"""Timing, scoring and running jobs, the same for us and the peers."""

import gc
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Job = dict[str, Any]
_NO_BFLOAT16 = "BENCH_NO_BFLOAT16"
"""Set it to have every side of `speed` and `whole_job` compute as on a CPU without bfloat16."""


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def hardware(device: str) -> str:
    chip = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name() if device == 'cuda' else chip}, torch {torch.__version__}"


def wait(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def median_ms(step: Callable[[], Any], device: str, repeats: int, seconds: float = 0) -> float:
    """After a warm-up, of at least so many repeats and seconds, which outlast a shared machine's bursts of load.

    A GPU is timed in blocks of steps, so that the host may run ahead as it does in training.
    """
    block = 25 if device == "cuda" else 1
    times = []
    while len(times) <= repeats or sum(times[1:]) * block < 1000 * seconds:
        wait(device)
        start = time.perf_counter()
        for _ in range(block):
            step()
        wait(device)
        times.append((time.perf_counter() - start) * 1000 / block)
    return statistics.median(times[1:])


def bfloat16_is_faster(device: str) -> bool:
    if device == "cpu" and os.environ.get(_NO_BFLOAT16):
        return False
    x = torch.randn(512, 768, device=device)
    times = [median_ms(lambda each=each: each @ each.T, device, 5) for each in (x.bfloat16(), x)]
    return device == "cuda" or times[0] < times[1]


def peak_bytes(device: str) -> int:
    """Allocated on the GPU, or the whole process's resident size."""
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    status = Path("/proc/self/status").read_text()  # getrusage would include the parent's peak
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def run_jobs(python: str, module: str, jobs: list[Job]) -> list[Job]:
    """In a fresh process, which gives each side its own packages and its own peak memory."""
    environment = os.environ | {"WANDB_MODE": "disabled", "HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_DISABLE": "1"}
    if jobs[0]["device"] == "cpu":
        environment["SPARSIFY_DISABLE_TRITON"] = "1"
    command = [python, "-m", module, json.dumps(jobs, default=str)]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{module} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def serve(tasks: dict[str, Callable[[Job], Job]]) -> None:
    if os.environ.get(_NO_BFLOAT16):
        capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": False, "amx_tile": False}
        torch.cpu.get_capabilities = lambda: capabilities
    results = []
    for job in json.loads(sys.argv[1]):
        if job["device"] == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
        results.append(job | tasks[job["task"]](job) | {"peak": peak_bytes(job["device"])})
    print(json.dumps(results))
